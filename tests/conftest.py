pytest_plugins = ["lmcache_ascend.testing.fixtures"]
