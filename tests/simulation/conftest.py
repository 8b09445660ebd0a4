import os

# LMCache reads this at import, and would log each allocation that a full pool refuses.
os.environ.setdefault("LMCACHE_LOG_LEVEL", "CRITICAL")


def pytest_ignore_collect(config):
    return config.getoption("--npu") or None
