"""The order of transfers among the model's work, and what becomes of them when the device fails."""

import gc
import itertools
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from lmcache_ascend.npu import streams
from lmcache_ascend.npu.connector import Copy
from lmcache_ascend.npu.streams import CopyQueue, CopyStream
from lmcache_ascend.testing import emulator
from tests.npu.bench import WAYS, finish, wait_until

TWO_BUFFERS = [Copy(0, [9, 3, 5, 1, 20, 7, 8, 2], 100)]
FIVE_BUFFERS = [Copy(0, range(20), 100)]
HUNG = 10**15

every_way = pytest.mark.parametrize(("route", "copier"), WAYS)


def save_sees_the_step_before_it(b):
    b.overwrite_cache(7)
    finish(b.save(TWO_BUFFERS))
    return b.pool_is_right()


def load_lands_after_the_step_before_it(b):
    b.overwrite_cache(7)
    finish(b.load(TWO_BUFFERS))
    return b.cache_is_right()


def fenced_save_misses_the_step_after_it(b):
    transfer = b.save(TWO_BUFFERS)
    transfer.fence()
    b.overwrite_cache(7)
    torch.npu.current_stream().synchronize()
    finish(transfer)
    return transfer.error is None and b.pool_is_right()


@every_way
def test_transfers_keep_their_place_among_the_steps(bench, route, copier):
    b = bench(route, copier)
    assert fenced_save_misses_the_step_after_it(b)
    assert load_lands_after_the_step_before_it(b)
    assert save_sees_the_step_before_it(b)


@pytest.mark.slow
@pytest.mark.fake_npu
class TestEveryWaitIsNeeded:
    """Controls: the test above can tell."""

    @every_way
    @pytest.mark.parametrize(
        "holds", [save_sees_the_step_before_it, load_lands_after_the_step_before_it]
    )
    def test_the_wait_for_the_step(self, bench, monkeypatch, route, copier, holds):
        b = bench(route, copier)
        monkeypatch.setattr(CopyStream, "wait_event", lambda stream, event: None)
        assert not holds(b)

    @every_way
    def test_the_fence(self, bench, monkeypatch, route, copier):
        b = bench(route, copier)
        monkeypatch.setattr(CopyQueue, "fence", lambda queue, transfer: None)
        assert not fenced_save_misses_the_step_after_it(b)

    @pytest.mark.parametrize("route", ["direct", "staged", "bounce"])
    def test_reading_the_stream_handle_afresh(self, bench, monkeypatch, route):
        b = bench(route, "kernel")
        handles = {stream: stream._torch_stream.npu_stream for stream in b.connector._saves.streams}
        monkeypatch.setattr(CopyStream, "handle", property(handles.get))
        assert not save_sees_the_step_before_it(b)

    @every_way
    def test_the_wait_for_the_end(self, bench, monkeypatch, route, copier):
        b = bench(route, copier)
        monkeypatch.setattr(CopyQueue, "_has_finished", lambda queue, work: True)
        assert not save_sees_the_step_before_it(b)
        torch.npu.synchronize()


@pytest.mark.parametrize("route", ["direct", "staged"])
def test_a_fence_drops_nothing_of_a_long_save(bench, route):
    b = bench(route)
    transfer = b.save(FIVE_BUFFERS)
    transfer.fence()
    b.overwrite_cache(7)
    torch.npu.current_stream().synchronize()
    b.check(transfer)


def test_a_fence_drops_what_waits_to_bounce_and_spares_other_saves(bench):
    b = bench("bounce")
    dropped = b.connector.save(b.pool, FIVE_BUFFERS, b.connector.record_event())
    spared = b.save([Copy(0, [40, 41], 100_000)])
    dropped.fence()
    finish(dropped)
    assert "reused" in dropped.error
    b.check(spared)


@pytest.mark.fake_npu
@every_way
def test_nothing_waits_for_a_hung_device(npu, bench, route, copier):
    b = bench(route, copier)
    npu.set(patience=HUNG)
    npu.reset_counters()
    transfers = [b.save(FIVE_BUFFERS), b.load([Copy(0, range(30, 50), 70_000)])]
    assert not any(transfer.poll() for transfer in transfers * 5)
    assert npu.counters()["syncs"] == npu.counters()["blocking_copies"] == 0
    npu.set(patience=0)
    b.check(*transfers)


@pytest.mark.fake_npu
@every_way
def test_loads_pass_saves_that_are_stuck(bench, route, copier):
    b = bench(route, copier)
    save = b.save(FIVE_BUFFERS)  # the fake does not run it until it is polled
    finish(b.load([Copy(0, range(30, 50), 70_000)]))
    assert not b.pool_is_right()
    b.check(save)


@every_way
def test_calls_from_new_threads(bench, route, copier):
    b = bench(route, copier)

    def on_a_new_thread(function, *arguments):
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(function, *arguments).result()

    b.overwrite_cache(7)
    transfer = on_a_new_thread(b.save, FIVE_BUFFERS, b.connector.record_event())
    wait_until(lambda: on_a_new_thread(transfer.poll))
    b.check(transfer)


@pytest.mark.fake_npu
def test_a_thread_on_another_device_stays_there(npu, bench):
    b = bench()
    torch.npu.set_device(1)
    transfer = b.save(FIVE_BUFFERS)
    finish(transfer)
    assert torch.npu.current_device() == 1
    torch.npu.set_device(npu.device)
    b.check(transfer)


@pytest.mark.fake_npu
@pytest.mark.parametrize("fault", ["fail_copies", "reject_copies"])
@pytest.mark.parametrize("direction", ["save", "load"])
@pytest.mark.parametrize(
    ("route", "copier"), [WAYS[1], *(pytest.param(*w, marks=pytest.mark.slow) for w in WAYS[::2])]
)
def test_a_failure_of_any_submission_is_reported(npu, bench, route, copier, direction, fault):
    b = bench(route, copier)
    start = getattr(b, direction)
    for submission in itertools.count():
        npu.set(fail_after=submission, **{fault: 1})
        transfer = start(TWO_BUFFERS)
        finish(transfer)
        assert npu.counters()["queued"] == 0
        if emulator.load().get(fault):
            break
        assert transfer.error is not None
        assert transfer.is_fault == (fault == "fail_copies")
        emulator.load().lib.emu_recover()
    assert submission >= 4
    npu.set(**{fault: 0})
    b.check(transfer)


@pytest.mark.fake_npu
@pytest.mark.parametrize(
    ("switches", "meaning"),
    [
        ({"fail_copies": 1}, "DMA error"),
        ({"fail_copies": 1, "fail_after": 1}, "vector core fault"),
        ({"reject_copies": 1}, "507002 (the stream's queue is full)"),
    ],
)
def test_an_error_has_its_meaning_and_only_a_refusal_is_mended_by_a_retry(
    npu, bench, switches, meaning
):
    b = bench("direct")
    npu.set(**switches)
    failed = b.load(FIVE_BUFFERS)
    finish(failed)
    assert meaning in failed.error

    npu.reset_counters()
    retry = b.load(FIVE_BUFFERS, fallback=True)
    finish(retry)
    if "reject_copies" in switches:
        b.check(retry)
    else:
        assert retry.is_fault
    assert npu.counters()["launches"] == 0


@pytest.mark.fake_npu
def test_a_later_transfer_polled_first_does_not_take_the_error_away(npu, bench):
    b = bench("staged")
    npu.set(fail_copies=1)
    first, second = b.save(TWO_BUFFERS), b.save([Copy(0, range(30, 40), 70_000)])
    finish(second)
    assert first.poll()
    assert first.error is not None


def test_a_stream_that_has_stopped_ends_its_transfers(bench, monkeypatch):
    b = bench()
    transfer = b.save(FIVE_BUFFERS)
    torch.npu.synchronize()

    def query(event):
        raise RuntimeError("NPU function error: aclrtQueryEventStatus, error code is 507010")

    monkeypatch.setattr(torch.npu.Event, "query", query)
    finish(transfer)
    assert transfer.error.startswith("the device has stopped answering")


@every_way
def test_close_finishes_what_is_queued_and_can_be_repeated(bench, route, copier):
    threads = threading.active_count()
    b = bench(route, copier)
    transfer = b.save(TWO_BUFFERS)
    b.connector.close()
    b.connector.close()
    b.check(transfer)
    wait_until(lambda: threading.active_count() <= threads)
    with pytest.raises(ValueError, match="closed"):
        b.connector.record_event()


@every_way
def test_close_frees_the_buffers_without_a_garbage_collection(bench, route, copier):
    b = bench(route, copier)
    queues = b.connector._saves, b.connector._loads
    alive = [weakref.ref(stream) for queue in queues for stream in queue.streams]
    transfer = b.save(TWO_BUFFERS)
    gc.disable()
    try:
        b.connector.close()
        assert [stream() for stream in alive] == [None] * 4
    finally:
        gc.enable()
    b.check(transfer)


@pytest.mark.fake_npu
def test_close_gives_up_on_a_hung_device_and_keeps_its_memory(npu, bench, monkeypatch):
    monkeypatch.setattr(streams, "_CLOSE_SECONDS", 0.01)
    monkeypatch.setattr(streams, "_abandoned", [])
    b = bench("staged")
    npu.set(patience=HUNG)
    transfer = b.save(FIVE_BUFFERS)
    b.connector.close()
    assert not transfer.poll()

    npu.set(patience=0)
    b.check(transfer)
    wait_until(lambda: npu.counters()["registered_bytes"] == 0)
