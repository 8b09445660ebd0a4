import threading
import time

import pytest
import torch

pytestmark = pytest.mark.fake_npu

SECONDS = 0.05


def spin():
    end = time.thread_time() + SECONDS
    while time.thread_time() < end:
        pass


def spin_in_the_fake():
    stream = torch.npu.Stream()
    stream.enqueue(spin)
    stream.synchronize()


def cpu_of(clock, work):
    start = clock()
    work()
    return clock() - start


def test_the_clocks_leave_out_the_fake_on_every_thread_and_nothing_else(npu):
    from lmcache_ascend.bench import clocks

    def on_another_thread():
        thread = threading.Thread(target=spin_in_the_fake)
        thread.start()
        thread.join()

    with clocks.leaving_out_the_fake():
        assert cpu_of(clocks.thread_cpu, spin) >= SECONDS
        assert 0 <= cpu_of(clocks.thread_cpu, spin_in_the_fake) < SECONDS / 2
        assert cpu_of(clocks.process_cpu, on_another_thread) < SECONDS / 2
    assert cpu_of(clocks.thread_cpu, spin_in_the_fake) >= SECONDS
