"""Writes one object to each lower tier, reads it back and deletes it."""

import os
import time
from collections.abc import Iterator
from concurrent import futures
from itertools import pairwise

from lmcache_ascend.cli.doctor.findings import Finding, info, problem, warning
from lmcache_ascend.config import Settings
from lmcache_ascend.core.keys import OWNER_BYTES
from lmcache_ascend.store.policy import make_policy
from lmcache_ascend.store.tiers import Item, Medium, ReadResult, Tier
from lmcache_ascend.store.tiers.factory import make_tiers

_OBJECT_BYTES = 8 << 20
_TIMEOUT_SECONDS = 60
_CURES = {
    Medium.MEMORY: "Check the tier's options.",
    Medium.DISK: "Make LMCACHE_LOCAL_DISK a writable directory on a healthy disk with free space.",
    Medium.REMOTE: "Check that the server is up and reachable, and its address and credentials. "
    "One that refuses only writes still gives its hits.",
}


def check(settings: Settings, tries_tiers: bool = True) -> Iterator[Finding]:
    try:
        make_policy(settings.eviction_policy, settings.pool_bytes(1) or 2**30)
        tiers, working = make_tiers(settings), 0
    except ValueError as wrong:
        yield problem("store", f"it cannot start: {wrong}", "Correct that setting.")
        return
    if not tries_tiers:
        for tier in tiers:
            detail = f"{tier.spec.place}: left alone; the doctor tries it without --report"
            yield info(tier.capabilities.medium.value, detail)
        return
    for tier in tiers:
        medium = tier.capabilities.medium
        # The trial has its own thread, which is abandoned if it hangs on a dead network mount.
        trial = futures.ThreadPoolExecutor(1).submit(_round_trip, tier)
        if not futures.wait([trial], _TIMEOUT_SECONDS).done:
            cause = f"no answer in {_TIMEOUT_SECONDS} seconds"
        elif error := trial.exception():
            cause = tier.explain(error)
        else:
            working += 1
            yield info(medium.value, f"{tier.spec.place}: {trial.result()}")
            continue
        yield warning(medium.value, f"{tier.spec.place}: {cause}", _CURES[medium])
    if tiers and not working and not settings.local_cpu:
        yield problem("tiers", "none works, and local_cpu is off", "Cure one, or switch it on.")


def _round_trip(tier: Tier) -> str:
    size = min(_OBJECT_BYTES, (tier.limit_bytes or 1 << 62) // 4)
    name = os.urandom(OWNER_BYTES + 32)
    sent, received = bytearray(os.urandom(size)), bytearray(size)
    tier.open()
    can = tier.capabilities
    if not (can.can_write and can.can_read and can.can_delete):
        tier.has([name])
        tier.close()
        return "answers; no round trip was tried, since it cannot write, read and delete"
    tier.open_for_writes()
    times = [time.perf_counter()]
    tier.write([Item(name, memoryview(sent))])
    times.append(time.perf_counter())
    is_found = tier.has([name]) == [True]
    times.append(time.perf_counter())
    results = tier.read([Item(name, memoryview(received))])
    times.append(time.perf_counter())
    tier.delete([name])
    tier.close()
    if not is_found or results != [ReadResult.INTACT] or received != sent:
        raise OSError("what was written did not come back")
    write, lookup, read = (end - start for start, end in pairwise(times))
    return (
        f"byte-exact, write {size / write / 1e9:.2f} GB/s, lookup {lookup * 1e3:.1f} ms, "
        f"read {size / read / 1e9:.2f} GB/s"
        + (" (page cache)" if can.medium is Medium.DISK else "")
    )
