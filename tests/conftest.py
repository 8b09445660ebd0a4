import gc
import logging
import os
from unittest import mock

import pytest

from lmcache_ascend.log import get_logger

pytest_plugins = ["lmcache_ascend.testing.fixtures"]

_logger = get_logger("lmcache_ascend")
_listeners = []
_make_record = logging.getLogRecordFactory()


def _tell_listeners(*arguments, **keywords):
    record = _make_record(*arguments, **keywords)
    if (record.name or "").startswith(_logger.name):
        for listener in _listeners:
            listener(record)
    return record


# Not `caplog` or a handler: vLLM removes those whenever it sets its logging up.
logging.setLogRecordFactory(_tell_listeners)


def _register_at_fork(register=os.register_at_fork, **hooks):
    if getattr(hooks.get("after_in_child"), "__module__", None) != "glide_sync.glide_client":
        register(**hooks)


# Valkey's client reconnects in every forked child, even once it is closed. A fork after the tiers'
# tests would wait for minutes on their ended servers. The store never forks once it has a tier.
os.register_at_fork = _register_at_fork


def pytest_collection_finish():
    """A garbage collection that walks all the imported modules takes a second."""
    gc.freeze()


@pytest.fixture(scope="module", autouse=True)
def own_environment():
    """vllm-ascend sets variables as it reads a launch line. Later engines must not inherit them."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def on_log():
    """Functions added to this list get each record that we log."""
    level = _logger.level
    _logger.setLevel(logging.INFO)
    yield _listeners
    _listeners.clear()
    _logger.setLevel(level)


@pytest.fixture
def log(on_log):
    """The lines that we log, each after its level."""
    lines = []
    on_log.append(lambda record: lines.append(f"{record.levelname} {record.getMessage()}"))
    return lines
