import functools
import mmap
import os
from pathlib import Path

import pytest

from lmcache_ascend import linux
from lmcache_ascend.npu.connector import Copy
from lmcache_ascend.testing import emulator
from tests.npu.bench import SEGMENT, wait_until

EVERYTHING = [Copy(0, range(128), 0)]  # four segments


@pytest.fixture
def bench(bench):
    return functools.partial(bench, num_blocks=128, pool_bytes=4 * SEGMENT)


def bounced_bytes():
    dmas = emulator.load().dmas()
    saves = [dma for dma in dmas if dma.kind == emulator.DEVICE_TO_HOST]
    return sum(dma.nbytes for dma in saves if dma.host_memory == emulator.PINNED)


def mappings():
    return Path("/proc/self/maps").read_text().count("bench-pool")


@pytest.mark.fake_npu
@pytest.mark.parametrize("route", ["direct", "staged"])
@pytest.mark.parametrize(
    ("switches", "refused"),
    [
        ({"refuse_register": 2}, 2),
        ({"register_limit": 3 * SEGMENT}, 1),
        ({"refuse_register": 1}, 4),
    ],
)
def test_a_refused_segment_falls_back_alone(npu, bench, logged, route, switches, refused):
    b = bench(route, mapped=False)
    npu.set(**switches)
    b.map_pool()
    npu.reset_counters()
    b.check(b.save(EVERYTHING))
    assert bounced_bytes() == refused * SEGMENT
    b.check(b.load([Copy(0, range(127, 0, -1), 5)]))
    assert sum(f"{refused} of the host pool's 4 segments" in line for line in logged) == 1


@pytest.mark.fake_npu
def test_a_pool_serves_while_it_is_being_registered(npu, bench):
    b = bench("direct", mapped=False)
    npu.set(hold_register=1)
    b.map_pool(wait=False)
    npu.reset_counters()
    b.check(b.save(EVERYTHING))
    assert bounced_bytes() == 4 * SEGMENT

    npu.set(hold_register=0)
    assert b.pool.wait_for_registration(120)
    npu.reset_counters()
    b.overwrite_cache(7)
    b.check(b.save(EVERYTHING))
    assert bounced_bytes() == 0


@pytest.mark.fake_npu
def test_the_bounce_route_registers_nothing(npu, bench):
    bench("bounce")
    assert npu.counters()["registrations"] == 0


def test_a_size_that_is_not_whole_pages(bench):
    b = bench(pool_bytes=SEGMENT + 2049)
    assert b.pool.refusal is None
    b.check(b.save([Copy(0, [1, 2], SEGMENT + 2049 - 4096)]))


def test_it_stays_mapped_until_its_last_transfer_has_ended(bench):
    b = bench()
    before = mappings()
    transfer = b.load(EVERYTHING)
    b.pool.close()
    b.pool.close()
    assert mappings() == before
    with pytest.raises(ValueError, match="pool is closed"):
        b.load(EVERYTHING)
    b.check(transfer)
    wait_until(lambda: mappings() < before)


def test_several_pools_and_none_needs_its_descriptor(bench):
    b = bench()
    fd = linux.memfd_create("second")
    os.ftruncate(fd, 4096)
    second, its_bytes = b.connector.map_pool(fd, 4096), mmap.mmap(fd, 4096)
    os.close(fd)
    transfer = b.connector.save(second, [Copy(0, [1], 0)], b.connector.record_event())
    b.check(transfer, b.save([Copy(0, [2], 0)]))
    assert its_bytes[:2048] == b.cache_model[2048:4096].tobytes()


@pytest.mark.parametrize("size", [0, -1, 1 << 30])
def test_a_size_that_the_file_does_not_have_is_refused(bench, size):
    b = bench(mapped=False)
    with pytest.raises(ValueError, match=r"bytes|size"):
        b.connector.map_pool(b.fd, size)
