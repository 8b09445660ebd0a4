import logging

import pytest

from lmcache_ascend.log import get_logger

pytest_plugins = ["lmcache_ascend.testing.fixtures"]


@pytest.fixture
def on_log():
    """Functions added to this list get each record that we log.

    Not by `caplog` or a handler: vLLM removes those whenever it sets its logging up.
    """
    listeners, logger = [], get_logger("lmcache_ascend")
    make_record, level = logging.getLogRecordFactory(), logger.level

    def tell_listeners(*arguments, **keywords):
        record = make_record(*arguments, **keywords)
        if (record.name or "").startswith(logger.name):
            for listener in listeners:
                listener(record)
        return record

    logging.setLogRecordFactory(tell_listeners)
    logger.setLevel(logging.INFO)
    yield listeners
    logger.setLevel(level)
    logging.setLogRecordFactory(make_record)


@pytest.fixture
def log(on_log):
    """The lines that we log, each after its level."""
    lines = []
    on_log.append(lambda record: lines.append(f"{record.levelname} {record.getMessage()}"))
    return lines
