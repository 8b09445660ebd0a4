"""These tests run on whichever release is installed; scripts/test_releases.py goes through all."""

import itertools
from contextlib import ExitStack, closing

import pytest

from tests.releases.stores import Store

_weights = itertools.count(1)
_SETTINGS = {
    "LMCACHE_ASCEND_STRICT": "1",
    "LMCACHE_ASCEND_LOOKUP_TIMEOUT": "20",  # a busy machine must not turn hits into misses
    "LMCACHE_ASCEND_TIER_TIMEOUT": "0.01",
    "LMCACHE_ASCEND_CONSUMER_SAVES": "1",
}


def pytest_ignore_collect(config):
    # All these tests are slow, so the quick loop does not even import them.
    return "not slow" in config.option.markexpr or config.getoption("--npu") or None


def pytest_pycollect_makemodule():
    import lmcache_ascend.testing.rig  # noqa: F401  (the oldest releases do not import without it)


@pytest.fixture(scope="package")
def store():
    with closing(Store()) as running:
        yield running


@pytest.fixture(scope="package")
def other_store():
    """As on a second host."""
    with closing(Store()) as running:
        yield running


@pytest.fixture
def start(store, npu, monkeypatch):
    """`start(scheduler, **options)` gives a rig. A test's rigs share weights, and so the cache.

    Afterwards nothing may be left: no request, block, lease or reservation.
    """
    from lmcache_ascend.testing.rig import Rig, ours_in
    from tests.releases.schedulers import DEFAULT

    weights, rigs = next(_weights), []
    with ExitStack() as running:

        def start(scheduler=DEFAULT, **options):
            options = scheduler.options(monkeypatch, {"weights": weights, **options})
            options["environ"] = store.env | _SETTINGS | options.get("environ", {})
            rigs.append(running.enter_context(Rig(**options)))
            return rigs[-1]

        start.rigs = rigs  # a test that closes one takes it out
        yield start
        npu.set(patience=2, reject_copies=0)
        for rig in rigs:
            rig.forget()
            assert all(request.finish_reason for request in rig.requests.values())
            for connector in ours_in(rig.connector):
                assert connector.scheduler is None or not len(connector.scheduler.tracker)
        store.wait_until_idle()
