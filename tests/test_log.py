"""Every line that the package logs can be found by searching for `lmcache`."""

import logging
from pathlib import Path

import lmcache_ascend
from lmcache_ascend.log import get_logger

PACKAGE = Path(lmcache_ascend.__file__).parent


def test_each_line_of_a_message_starts_with_the_name(caplog):
    logger = get_logger("lmcache_ascend.test")
    logger.addHandler(caplog.handler)
    try:
        logger.log(logging.ERROR, "%d%% of\n%s", 5, "%s lines")
    finally:
        logger.removeHandler(caplog.handler)
    assert caplog.messages[0] == "[lmcache-ascend] 5% of\n[lmcache-ascend] %s lines"


def test_no_module_makes_a_logger_of_its_own():
    makers = [
        str(path.relative_to(PACKAGE))
        for path in PACKAGE.rglob("*.py")
        if "logger = " in (text := path.read_text()) and "logger = get_logger(" not in text
    ]
    # The device operations run in LMCache's server, which sets up no vLLM logger.
    assert sorted(makers) == ["integration/lmcache/device_ops.py", "log.py"]
