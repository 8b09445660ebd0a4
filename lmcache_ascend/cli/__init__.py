"""The `lmcache-ascend` command."""
