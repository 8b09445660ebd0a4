import contextlib

import pytest


@pytest.fixture
def bench(npu):
    """`bench(route, copier, ...)` gives a `Bench` with small buffers, which ends with the test."""
    from tests.npu.bench import SEGMENT, Bench, interleaved

    def make(route="auto", copier="auto", layout=None, num_blocks=64, mapped=True, **options):
        options = {"pool_bytes": 128 << 10, "buffer_bytes": 8192, **options}
        options.setdefault("segment_bytes", SEGMENT)
        layout = layout or interleaved()
        made = Bench(npu.device, layout, num_blocks, route=route, copier=copier, **options)
        benches.callback(made.close)
        return made.map_pool() if mapped else made

    if npu.is_fake:
        npu.set(strict=1)
    with contextlib.ExitStack() as benches:
        yield make
        if npu.is_fake:
            npu.set(hold_register=0, patience=0)
    if npu.is_fake:
        assert npu.counters()["registered_bytes"] == 0


@pytest.fixture
def logged(on_log):
    lines = []
    on_log.append(lambda record: lines.append(record.getMessage()))
    return lines
