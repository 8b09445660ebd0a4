import contextlib

import pytest

from lmcache_ascend.testing.remotes import valkey as valkey
from tests.store.peers import LocalStore, connect


@pytest.fixture
def local():
    """`local(pages, **settings)` makes a store in this process. It must end up unused."""
    with contextlib.ExitStack() as stack:

        def make(*arguments, **settings):
            return stack.enter_context(contextlib.closing(LocalStore(*arguments, **settings)))

        yield make


@pytest.fixture
def join(private_store):
    """`join(settings, **hello)` connects to the store's own process, and starts it if need be."""
    with contextlib.ExitStack() as stack:

        def make(settings=None, **hello):
            peer = connect(settings or private_store.settings(), **hello)
            return stack.enter_context(contextlib.closing(peer))

        yield make
