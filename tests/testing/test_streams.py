"""A missing wait must show on the fake NPU, and a correct program must not notice the deferral."""

import threading

import pytest
import torch

from lmcache_ascend.testing import emulator

fake_only = pytest.mark.fake_npu


def pinned(value, count=8):
    return torch.full((count,), value, dtype=torch.int32, pin_memory=True)


def settled(value, npu, count=8):
    tensor = torch.full((count,), value, dtype=torch.int32, device=npu.device)
    torch.npu.synchronize()
    return tensor


@pytest.mark.parametrize("waits", [True, pytest.param(False, marks=fake_only)])
def test_the_model_sees_a_load_only_if_it_waits(npu, waits):
    cache, side = settled(0, npu), torch.npu.Stream()
    with torch.npu.stream(side):
        cache.copy_(pinned(7), non_blocking=True)
    if waits:
        torch.npu.current_stream().wait_stream(side)
    assert cache.sum().item() == (56 if waits else 0)


@pytest.mark.parametrize("waits", [True, pytest.param(False, marks=fake_only)])
@pytest.mark.parametrize(
    "write",
    [
        lambda cache, sevens: cache.fill_(7),
        lambda cache, sevens: cache.copy_(sevens),
        lambda cache, sevens: cache.add_(sevens),
        lambda cache, sevens: torch.maximum(sevens, sevens, out=cache),
    ],
)
def test_a_save_sees_the_models_write_only_if_it_waits(npu, write, waits):
    cache, sevens, saved, side = settled(0, npu), settled(7, npu), pinned(1), torch.npu.Stream()
    write(cache, sevens)
    if waits:
        side.wait_event(torch.npu.current_stream().record_event())
    with torch.npu.stream(side):
        saved.copy_(cache, non_blocking=True)
    side.synchronize()
    assert saved.tolist() == [7 if waits else 0] * 8


@fake_only
def test_the_cache_writing_operator_is_queued(npu):
    import torch_npu

    keys, values = torch.zeros(2, 2, 4, 1, 8, device=npu.device)
    rows, slots = torch.ones(2, 1, 8, device=npu.device), torch.tensor([5, -1], device=npu.device)
    torch.npu.synchronize()
    torch_npu.npu_scatter_pa_kv_cache(rows, rows, keys, values, slots)
    with torch.npu.stream(torch.npu.Stream()):
        assert keys.sum().item() == 0
    assert keys.sum().item() == keys[1, 1].sum().item() == 8


@fake_only
def test_a_pinned_source_is_read_late_and_a_pageable_one_at_once(npu):
    for source, expected in (pinned(1), 2), (torch.ones(8, dtype=torch.int32), 1):
        on_device = source.to(npu.device, non_blocking=True)
        source.fill_(2)
        assert on_device.tolist() == [expected] * 8


@fake_only
def test_a_non_blocking_read_holds_poison_until_it_is_waited_for(npu):
    on_host = settled(3, npu).to("cpu", non_blocking=True)
    assert on_host.tolist() == [-1] * 8
    torch.npu.current_stream().synchronize()
    assert on_host.tolist() == [3] * 8


@fake_only
@pytest.mark.parametrize("polled", ["event", "stream"])
def test_polling_completes_work_but_not_at_first(npu, polled):
    cache, saved, side = settled(5, npu), pinned(0), torch.npu.Stream()
    with torch.npu.stream(side):
        saved.copy_(cache, non_blocking=True)
    query = side.record_event().query if polled == "event" else side.query
    assert not query()
    assert saved.sum() == 0
    assert any(query() for _ in range(10))
    assert saved.sum() == 40


def test_an_event_that_was_never_recorded_is_complete(npu):
    assert torch.npu.Event().query()


@fake_only
@pytest.mark.parametrize("fresh_handle", [True, False])
def test_a_cached_stream_handle_overtakes_the_task_queue(npu, fresh_handle):
    cache, saved, side = settled(0, npu), pinned(1), torch.npu.Stream()
    handle = side.npu_stream
    cache.fill_(7)
    side.wait_stream(torch.npu.current_stream())
    handle = side.npu_stream if fresh_handle else handle
    lib = emulator.load().lib
    assert lib.aclrtMemcpyAsync(saved.data_ptr(), 32, cache.data_ptr(), 32, 2, handle) == 0
    side.synchronize()
    assert saved.tolist() == [7 if fresh_handle else 0] * 8


@fake_only
def test_a_queued_operators_failure_comes_at_the_next_wait_and_only_once(npu):
    cache, beyond = settled(0, npu), torch.tensor([99], device=npu.device)
    cache.index_fill_(0, beyond, 1)
    with pytest.raises(RuntimeError, match="queued earlier"):
        torch.npu.synchronize()
    assert cache.sum().item() == 0


@fake_only
def test_a_failed_copy_is_reported_with_its_code(npu):
    cache, side = settled(0, npu), torch.npu.Stream()
    npu.set(fail_copies=1)
    with torch.npu.stream(side):
        cache.copy_(pinned(7), non_blocking=True)
    with pytest.raises(RuntimeError, match=r"error code is \d+"):
        side.record_event().synchronize()


@fake_only
def test_waiting_is_refused_during_a_capture(npu):
    npu.set(capturing=1)
    assert torch.npu.is_current_stream_capturing()
    with pytest.raises(RuntimeError, match="error code"):
        torch.npu.current_stream().synchronize()


def test_work_queued_in_inference_mode_can_be_waited_for_outside_it(npu):
    with torch.inference_mode():
        cache = settled(0, npu).add_(2)
    with torch.device("npu"):
        torch.npu.synchronize()
    assert cache.tolist() == [2] * 8


def test_two_threads_keep_their_own_streams_and_order(npu):
    shared, results = settled(0, npu), {}

    def count(step):
        torch.npu.set_device(npu.device)
        model, side, total = torch.npu.current_stream(), torch.npu.Stream(), settled(0, npu)
        for _ in range(100):
            shared.add_(step)
            side.wait_stream(model)
            with torch.npu.stream(side):
                total.add_(step)
                results[step] = total[0].item()

    threads = [threading.Thread(target=count, args=(step,)) for step in (1, 2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {1: 100, 2: 200}
    assert shared.tolist() == [300] * 8
