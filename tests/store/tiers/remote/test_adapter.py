"""An adapter for which there is no direct connection, so that errors come only as misses."""

import contextlib
import os

import pytest

from lmcache_ascend.store.tiers.remote.keys import server_key
from tests.store.tiers.remote.objects import (
    DAMAGED,
    INTACT,
    MISSING,
    blank,
    make_tier,
    names,
    objects,
    read,
    reason,
)

pytestmark = pytest.mark.slow

SPEC = {"type": "native_plugin", "module_path": __name__, "class_name": "Server"}


class Server:
    """A client of the kind that LMCache's `native_plugin` takes. `refusals` counts down."""

    def __init__(self):
        self._fd, self._done, self._task = os.eventfd(0, os.EFD_NONBLOCK), [], 0
        Server.clients += 1

    def event_fd(self):
        return self._fd

    def submit_batch_exists(self, keys):
        return self._run("exists", keys, keys, lambda key, _: key in self.values)

    def submit_batch_get(self, keys, views):
        return self._run("get", keys, views, self._get)

    def submit_batch_set(self, keys, views):
        return self._run("set", keys, views, self._set)

    def drain_completions(self):
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._fd)
        return [self._done.pop(0) for _ in range(len(self._done))]

    def close(self):
        os.close(self._fd)

    def _get(self, key, view):
        if key in self.values:
            view.cast("B")[:] = self.values[key]
        return key in self.values

    def _set(self, key, view):
        self.values[key] = bytes(view)
        return True

    def _run(self, command, keys, views, step):
        self._task += 1
        if self.refusals.get(command):
            self.refusals[command] -= 1
            self._done.append((self._task, False, "refused", [False] * len(keys)))
        else:
            self._done.append((self._task, True, "", list(map(step, keys, views))))
        os.eventfd_write(self._fd, 1)
        return self._task


@pytest.fixture(autouse=True)
def empty_server():
    Server.values, Server.refusals, Server.clients = {}, {}, 0


def test_only_wrong_bytes_are_damage(opened):
    tier, items = opened(SPEC), objects(3)
    tier.write(items[:2])
    key = server_key(items[1].name)
    Server.values[key] = Server.values[key][::-1]
    assert read(tier, items) == [INTACT, DAMAGED, MISSING]


@pytest.mark.parametrize("command", ["get", "exists"])
def test_a_refusal_is_tried_again_and_then_raises(opened, command):
    tier, items = opened(SPEC, seconds=4.0), objects(2)
    tier.write(items)
    Server.refusals[command] = 2
    assert read(tier, items) == [INTACT] * 2
    Server.refusals[command] = 10**6
    assert "the server" in reason(tier, "read", blank(items))


def test_a_server_that_refuses_writes_gives_its_hits_on_the_same_connection(opened):
    tier, items = opened(SPEC), objects(2)
    tier.write(items[:1])
    Server.refusals["set"] = 10**6
    assert "a write failed" in reason(tier, "write", items)
    tier.open()
    assert "a write failed" in reason(tier, "open_for_writes")
    assert (tier.has(names(items[1:])), read(tier, items)) == ([False], [INTACT, MISSING])
    assert Server.clients == 1


def test_a_server_that_refuses_everything_does_not_open():
    Server.refusals = dict.fromkeys(("exists", "get", "set"), 10**6)
    assert "refuses" in reason(make_tier(SPEC, seconds=2.0), "open")
