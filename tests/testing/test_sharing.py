"""Memory and events that two processes share. A missing wait must show on the fake NPU."""

import gc
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

pytestmark = pytest.mark.slow
fake_only = pytest.mark.fake_npu
with_and_without = pytest.mark.parametrize("waits", [True, pytest.param(False, marks=fake_only)])

COUNT = 1 << 15
_kept = []  # what the other process has exported


@pytest.fixture(scope="module")
def in_other_process():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda function, *args: pool.submit(function, *args).result()


@pytest.fixture
def cache(npu):
    tensor = torch.zeros(COUNT, dtype=torch.int32, device=npu.device)
    torch.npu.synchronize()
    return tensor


def share(tensor):
    return tensor.untyped_storage()._share_npu_()


def opened(description):
    torch.npu.init()
    storage = torch.UntypedStorage._new_shared_npu(*description)
    return torch.empty(0, dtype=torch.int32, device=storage.device).set_(storage, 0, (COUNT,))


def recorded():
    event = torch.npu.Event(interprocess=True)
    event.record()
    return event


def read(description, handle):
    tensor = opened(description)
    if handle is not None:
        torch.npu.Event.from_ipc_handle(tensor.device, handle).wait()
    return tensor.unique().tolist()


def write(description, value):
    tensor = opened(description).fill_(value)
    _kept[:] = tensor, recorded()
    return _kept[1].ipc_handle()


@with_and_without
def test_an_importer_sees_a_write_only_if_it_waits(in_other_process, cache, waits):
    description = share(cache)
    cache.fill_(7)
    written = recorded()
    handle = written.ipc_handle()
    assert in_other_process(read, description, handle if waits else None) == [7 if waits else 0]


@pytest.mark.parametrize(
    "how", ["wait", "synchronize", "poll", pytest.param(None, marks=fake_only)]
)
def test_an_exporter_sees_a_write_only_if_it_waits(in_other_process, cache, how):
    written = torch.npu.Event.from_ipc_handle(
        cache.device, in_other_process(write, share(cache), 7)
    )
    if how == "poll":
        while not written.query():
            pass
    elif how is not None:
        getattr(written, how)()
    assert cache.unique().tolist() == [7 if how else 0]


@fake_only
def test_a_wait_on_another_stream_does_not_count(in_other_process, cache):
    written = torch.npu.Event.from_ipc_handle(
        cache.device, in_other_process(write, share(cache), 7)
    )
    side = torch.npu.Stream()
    side.wait_event(written)
    assert not written.query()
    assert cache.unique().tolist() == [0]
    side.synchronize()
    assert cache.unique().tolist() == [7]


@fake_only
def test_a_wait_covers_nothing_behind_the_event(in_other_process, cache):
    description = share(cache)
    cache.fill_(7)
    written = recorded()
    cache.fill_(8)
    assert in_other_process(read, description, written.ipc_handle()) == [7]


def test_sharing_keeps_the_address_and_the_bytes(in_other_process, cache):
    address = cache.fill_(5).data_ptr()
    assert in_other_process(read, share(cache[100:]), None) == [5]
    assert (cache.data_ptr(), cache.unique().tolist()) == (address, [5])


@fake_only
def test_what_the_exporter_has_dropped_is_an_error(in_other_process, npu, cache):
    with pytest.raises(RuntimeError, match="has destroyed it"):
        in_other_process(read, share(cache), recorded().ipc_handle())
    description = share(torch.empty_like(cache))
    gc.collect()
    with pytest.raises(RuntimeError, match="has freed it"):
        in_other_process(read, description, None)


def test_only_an_interprocess_event_has_a_handle(npu):
    with pytest.raises(RuntimeError, match="interprocess"):
        torch.npu.current_stream().record_event().ipc_handle()
