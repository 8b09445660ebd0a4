import os

# LMCache reads this at import, and would log each allocation that a full pool refuses.
os.environ.setdefault("LMCACHE_LOG_LEVEL", "CRITICAL")


def pytest_ignore_collect(config):
    # Merely importing vLLM would use up much of the quick loop's minute.
    return "not slow" in config.option.markexpr or config.getoption("--npu") or None
