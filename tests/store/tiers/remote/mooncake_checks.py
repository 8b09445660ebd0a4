"""The Mooncake tier against a real master. test_mooncake.py runs this in a network of its own."""

import contextlib
import itertools
import mmap
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from lmcache_ascend.store.tiers import Item, NoRoom, StillInUse, format
from lmcache_ascend.store.tiers.remote import mooncake_direct
from lmcache_ascend.store.tiers.remote.keys import mooncake_key
from lmcache_ascend.store.tiers.remote.mooncake import MooncakeConnection
from lmcache_ascend.testing.mooncake import lending
from lmcache_ascend.testing.network import SWITCH_ADDRESS, Network
from lmcache_ascend.testing.remotes import Mooncake
from lmcache_ascend.testing.store import wait_until
from tests.store.tiers.remote.objects import (
    DAMAGED,
    INTACT,
    MIB,
    MISSING,
    damaged,
    make_tier,
    names,
    objects,
    reason,
)

LENT = 64 * MIB
DIRECT = {"batch_put_from_multi_buffers", "batch_get_into_multi_buffers", "batch_get_into"}
COPYING = {"put_parts", "batch_get_buffer"}


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def network(stack):
    return stack.enter_context(contextlib.closing(Network()))


@pytest.fixture
def master(stack, network, tmp_path):
    master = stack.enter_context(contextlib.closing(Mooncake(tmp_path, SWITCH_ADDRESS)))
    master.start()
    return master


@pytest.fixture
def opened(master):
    """`opened(lends, **options)` is a tier on the switch."""
    tiers = []

    def make(lends=0, **options):
        options = {"global_segment_size": lends, "local_buffer_size": "32MB"} | options
        query = "&".join(f"{key}={value}" for key, value in options.items())
        tiers.append(make_tier(f"mooncakestore://{master.address}?{query}", seconds=4.0))
        tiers[-1].open()
        return tiers[-1]

    yield make
    for tier in tiers:
        tier.close()


@pytest.fixture
def peer(stack, network, master):
    """Another host, and its process that lends memory."""
    host = network.add_host()
    return host, stack.enter_context(lending(host, master.address, LENT))


def in_pool(items, is_blank=False):
    """Copies that lie side by side in one mapping, as in a store."""
    sizes = [len(item.data) for item in items]
    pool, ends = memoryview(mmap.mmap(-1, sum(sizes))), itertools.accumulate(sizes)
    if not is_blank:
        pool[:] = b"".join(item.data for item in items)
    return [Item(i.name, pool[end - len(i.data) : end]) for i, end in zip(items, ends, strict=True)]


def read(tier, items):
    copies = in_pool(items, is_blank=True)
    results = tier.read(copies)
    for item, copy, result in zip(items, copies, results, strict=True):
        assert result is not INTACT or bytes(copy.data) == bytes(item.data)
    return results


def read_once_back(tier, items):
    """For a moment after a host was silent, Mooncake still fails each transfer to it."""

    def attempt():
        with contextlib.suppress(ConnectionError):
            return read(tier, items)

    return wait_until(attempt, "the host to be read again")


def watched(tier):
    """Records the calls to the tier's client, which still gets them."""
    connection = tier._connection
    connection._client = connection._direct._client = mock.Mock(wraps=connection._client)
    return connection._client


def transfers(client):
    called = [call[0] for call in client.method_calls if call[0] in DIRECT | COPYING]
    client.reset_mock()
    return called


def compressible(count):
    values = np.random.default_rng(0).normal(size=(count, 1 << 16)).astype(np.float32)
    bf16 = (values.view(np.uint32) >> 16).astype(np.uint16)
    return [
        Item(i.name, memoryview(v.tobytes())) for i, v in zip(objects(count), bf16, strict=True)
    ]


def test_a_batch_is_one_call_straight_to_and_from_the_pool(opened, peer):
    tier = opened()
    assert os.environ["MC_FORCE_TCP"] == "1"
    client, items = watched(tier), in_pool(objects(100) + objects(2, 17 * MIB, owner=b""))
    tier.write(items)
    assert read(tier, items + objects(1)) == [INTACT] * 102 + [MISSING]
    assert transfers(client) == ["batch_put_from_multi_buffers", "batch_get_into_multi_buffers"]

    batches = [in_pool(objects(300, 1024)) for _ in range(6)]  # more than Mooncake would queue
    with ThreadPoolExecutor(len(batches)) as threads:
        list(threads.map(tier.write, batches))
        assert set().union(*threads.map(lambda batch: read(tier, batch), batches)) == {INTACT}
        assert threads.submit(os.nice, 0).result() > os.nice(0)  # a call spins while it waits

    (item,) = objects(1)
    for bad in filter(None, damaged(bytes(item.data) + format.trailer(item))):
        assert client.put(mooncake_key(item.name), bad) == 0
        assert read(tier, [items[0], item, items[1]]) == [INTACT, DAMAGED, INTACT]
        tier.delete([item.name])


@pytest.mark.parametrize("protocol", ["tcp", "tcp, old", "rdma", "rdma, refused", "ascend"])
def test_plain_and_compressed_objects_mix_on_each_transport_s_route(opened, peer, protocol):
    """The bytes go by TCP. What differs is which of Mooncake's calls the tier makes."""
    tier = opened()
    client, direct = watched(tier), tier._connection._direct
    direct._protocol = protocol.partition(",")[0]
    direct._waits_for_all_parts &= "old" not in protocol
    if "refused" in protocol:
        client.register_buffer.return_value = -1
    plain, shrunk = in_pool(compressible(3)), compressible(3)
    stored = list(map(format.compressed, shrunk))
    assert tier.capabilities.can_compress and all(item.plain_size for item in stored)
    tier.write([*plain[:2], *stored, plain[2]])
    transfers(client)
    assert read(tier, [shrunk[0], *plain, *objects(1), *shrunk[1:]]) == (
        [INTACT] * 4 + [MISSING] + [INTACT] * 2
    )
    assert client.register_buffer.called == protocol.startswith("rdma")
    is_direct = protocol in ("tcp", "rdma")
    assert set(transfers(client)) <= (DIRECT if is_direct else COPYING)
    assert (read(tier, shrunk), len(transfers(client))) == ([INTACT] * 3, 1)
    if not is_direct:
        assert "raise local_buffer_size" in reason(tier, "write", objects(1, 33 * MIB))


def test_a_full_cluster_evicts_and_no_failure_takes_back_what_was_lent(opened, master):
    tier = opened(LENT)
    for _ in range(12):  # three times what fits
        tier.write(items := in_pool(objects(4, 4 * MIB)))
    assert read(tier, items[-1:]) == [INTACT]

    kept = []  # a read leases an object for 10 s, and the master evicts none that is leased
    with pytest.raises(NoRoom):
        while True:
            tier.write(items := in_pool(objects(1, 4 * MIB)))
            assert read(tier, items) == [INTACT]
            kept += items
    tier.open()
    tier.open_for_writes()
    assert len(kept) > 8 and set(read(tier, kept)) == {INTACT}

    connection = tier._connection
    master.kill()
    assert "master does not answer" in reason(tier, "open")
    master.start()
    wait_until(lambda: master.view.lent_bytes() == LENT, "the client to lend again")
    tier.open()
    tier.write(kept[:2])
    assert tier._connection is connection and read(tier, kept[:3]) == [INTACT, INTACT, MISSING]


def test_an_object_that_is_far_too_long_is_damaged_and_not_fetched(opened, peer):
    tier, (item,) = opened(), objects(1)
    client = watched(tier)
    assert client.put(mooncake_key(item.name), bytes(24 * MIB)) == 0
    assert read(tier, [item]) == [DAMAGED] and "batch_get_buffer" not in transfers(client)


def test_a_client_whose_first_check_fails_keeps_lending(master, monkeypatch):
    tier = make_tier(f"mooncakestore://{master.address}?global_segment_size={LENT}", seconds=4.0)
    with contextlib.closing(tier):
        with monkeypatch.context() as blip, pytest.raises(ConnectionError):
            blip.setattr(MooncakeConnection, "check", mock.Mock(side_effect=ConnectionError))
            tier.open()
        connection = tier._connection
        tier.open()
        assert tier._connection is connection and master.view.lent_bytes() == LENT


def test_a_prefix_stays_on_the_host_that_saved_it(opened, peer):
    tier, items = opened(LENT), in_pool(objects(64))
    tier.write(items)
    peer[1].kill()
    assert set(read(tier, items)) == {INTACT}


def test_a_silent_host_is_named_and_its_objects_are_not_called_damaged(opened, peer, monkeypatch):
    (host, lender), tier, items = peer, opened(), in_pool(objects(2, MIB))
    tier.write(items)
    host.cut()
    assert "local_hostname" in reason(tier, "read", in_pool(items))
    host.mend()
    assert read_once_back(tier, items) == [INTACT] * 2

    monkeypatch.setattr(mooncake_direct, "_GIVES_UP_SECONDS", 0.0)
    assert read(tier, items + objects(1)) == [INTACT, INTACT, MISSING]
    lender.send_signal(signal.SIGSTOP)
    with pytest.raises(StillInUse):
        tier.read(in_pool(items))
    lender.send_signal(signal.SIGCONT)
    client = watched(tier)
    assert read_once_back(tier, items) == [INTACT] * 2
    assert set(transfers(client)) == {"batch_get_buffer"}


def test_each_failure_to_start_says_why_and_lets_other_threads_run(opened, master):
    assert "no host lends it memory" in reason(opened(), "open_for_writes")
    with pytest.raises(OSError, match="Unsupported transport ascend"):
        opened(protocol="ascend")

    # A client that waited for the master in this process would keep this thread from thawing it.
    master.freeze()
    threading.Timer(2.0, master.thaw).start()
    assert opened().has(names(objects(1))) == [False]

    master.kill()
    with pytest.raises(OSError, match=r"master cannot be reached \(Connection refused\)"):
        opened()
