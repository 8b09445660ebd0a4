"""Steps that the tests of a purge share, whatever the server."""

import concurrent.futures
import contextlib
import dataclasses
import threading

from lmcache_ascend.core.keys import MODEL_BYTES, TENANT_BYTES
from lmcache_ascend.store.tiers import Owners
from lmcache_ascend.store.tiers.remote.connection import CANARY, stored_bytes
from tests.store.tiers.remote.objects import INTACT, names, objects, read

QWEN, GLM, LLAMA = (bytes([byte]) * MODEL_BYTES for byte in (0xA1, 0xB2, 0xC3))
ALICE, BOB, UNSALTED = (bytes([byte]) * TENANT_BYTES for byte in (0xD4, 0xE5, 0))


def labelled(count, owner, model, size=64):
    return [dataclasses.replace(item, model=model) for item in objects(count, size, owner)]


def markers(count, owner):
    return objects(count, 1, owner)


def write(tier, items):
    for start in range(0, len(items), 100):
        tier.write(items[start : start + 100])


@contextlib.contextmanager
def traffic(tier, owner):
    """Writes, finds and reads new objects until the block ends. Gives the list of them."""
    written, is_over = [], threading.Event()

    def run():
        while not (written and is_over.is_set()):
            items = objects(2, 64, owner)
            tier.write(items)
            assert (tier.has(names(items)), read(tier, items)) == ([True] * 2, [INTACT] * 2)
            written.extend(items)

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        running = thread.submit(run)
        try:
            yield written
        finally:
            is_over.set()
        running.result()


def check_purges(tier, many, can_list=True):
    """Removes a tenant with `many` objects, then a model's tenant, two models, and everyone."""
    alice = labelled(many, QWEN + ALICE, "qwen") + markers(2, GLM + ALICE)
    bob_on_qwen = labelled(3, QWEN + BOB, "qwen") + markers(1, QWEN + BOB)
    others = labelled(2, QWEN + UNSALTED, "qwen") + labelled(3, GLM + BOB, "glm")
    rest = labelled(2, LLAMA + BOB, "llama") + objects(3, 64, owner=b"")
    assert tier.capabilities.can_purge
    tier.open_for_writes()
    write(tier, alice + bob_on_qwen + others + rest)
    models = {(QWEN, "qwen"), (GLM, "glm"), (LLAMA, "llama")}
    assert tier.models() == (models if can_list else set())

    def purge(owners, gone, kept):
        counted = tier.purge(owners, is_dry_run=True) if can_list else None
        removed = tier.purge(owners, is_dry_run=False)
        assert removed.objects == len(gone)
        assert removed.nbytes in (None, sum(map(stored_bytes, gone)))
        assert counted in (None, removed)
        assert tier.has(names([*gone, *kept, CANARY])) == [False] * len(gone) + [True] * (
            len(kept) + 1
        )
        return removed.has_ownerless

    with traffic(tier, LLAMA + UNSALTED) as written:
        has_ownerless = purge(Owners(tenant=ALICE), alice, bob_on_qwen + others + rest)
    assert has_ownerless is (True if can_list else None)
    if can_list:
        purge(Owners(frozenset()), [], bob_on_qwen)
    purge(Owners(frozenset([QWEN]), BOB), bob_on_qwen, others + rest)
    purge(Owners(frozenset([QWEN, GLM])), others, rest)
    assert purge(Owners(), rest + written, []) is False
    assert purge(Owners(tenant=ALICE), [], []) is (False if can_list else None)
    assert tier.models() == set()
    tier.write(alice[:2])
    assert read(tier, alice[:2]) == [INTACT] * 2
