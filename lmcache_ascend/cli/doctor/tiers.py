"""Writes one object to each lower tier, reads it back and deletes it."""

import os
import time
from collections.abc import Iterator
from concurrent import futures
from itertools import pairwise

from lmcache_ascend.cli.doctor.findings import Finding, info, problem, warning
from lmcache_ascend.config import Settings
from lmcache_ascend.store.tiers.specs import make_backends
from lmcache_ascend.store.tiers.tier import Backend, Item, Outcome

_OBJECT_BYTES = 8 << 20
_TIMEOUT_SECONDS = 60
_CURES = {
    "disk": "Make LMCACHE_LOCAL_DISK a writable directory on a healthy disk with room to spare.",
    "remote": "Check that the server is up and reachable, and its address and credentials.",
}


def check(settings: Settings) -> Iterator[Finding]:
    backends, working = make_backends(settings), 0
    for backend in backends:
        # On a thread that is left behind if it hangs, as on a dead network mount.
        trial = futures.ThreadPoolExecutor(1).submit(_round_trip, backend)
        if not futures.wait([trial], _TIMEOUT_SECONDS).done:
            cause = f"no answer in {_TIMEOUT_SECONDS} seconds"
        elif error := trial.exception():
            cause = backend.explain(error)
        else:
            working += 1
            yield info(backend.kind, f"{backend.place}: {trial.result()}")
            continue
        yield warning(backend.kind, f"{backend.place}: {cause}", _CURES[backend.kind])
    if backends and not working and not settings.local_cpu:
        yield problem("tiers", "none works, and local_cpu is off", "Cure one, or switch it on.")


def _round_trip(backend: Backend) -> str:
    size = min(_OBJECT_BYTES, (backend.limit_bytes or 1 << 62) // 4)
    name, sent, received = os.urandom(32), bytearray(os.urandom(size)), bytearray(size)
    backend.open()
    times = [time.perf_counter()]
    backend.write([Item(name, 0, memoryview(sent))], [])
    times.append(time.perf_counter())
    is_found = backend.has([name]) == [True]
    times.append(time.perf_counter())
    outcomes = backend.read([Item(name, 0, memoryview(received))])
    times.append(time.perf_counter())
    backend.discard([name])
    backend.close()
    if not is_found or outcomes != [Outcome.READ] or received != sent:
        raise OSError("what was written did not come back")
    write, lookup, read = (end - start for start, end in pairwise(times))
    return (
        f"byte-exact, write {size / write / 1e9:.2f} GB/s, lookup {lookup * 1e3:.1f} ms, "
        f"read {size / read / 1e9:.2f} GB/s" + (" (page cache)" if backend.kind == "disk" else "")
    )
