import contextlib

import pytest

from lmcache_ascend.testing.remotes import S3
from tests.store.tiers.remote.objects import make_bucket, make_tier


@pytest.fixture
def closing():
    """`closing(thing)` gives the thing back, and closes it after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))


@pytest.fixture
def opened(closing):
    """`opened(server)` is a tier that can be read. `server` is a URL, or an adapter's spec."""

    def make(server, **options):
        tier = closing(make_tier(server, **options))
        tier.open()
        return tier

    return make


@pytest.fixture(scope="package")
def s3(tmp_path_factory):
    """One server for all tests, as it is slow to start. Random names keep them apart."""
    with contextlib.closing(S3(tmp_path_factory.mktemp("s3"), tls=True)) as server:
        server.start()
        make_bucket(server)
        yield server
