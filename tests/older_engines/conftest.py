"""Full engines of 0.9.2rc1 and 0.11.0. scripts/test_releases.py runs them on those releases."""

from lmcache_ascend.testing.simulation import has_older_release

collect_ignore_glob = [] if has_older_release() else ["test_*.py"]
