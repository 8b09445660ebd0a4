"""A graph replays the device's work, and none of the host's."""

import os
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch_npu

from lmcache_ascend.npu.acl import OnDevice
from lmcache_ascend.testing.modes import COMPILED

pytestmark = pytest.mark.fake_npu


def captured(function):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        result = function()
    return graph, result


def test_a_replay_reads_new_inputs_and_keeps_the_hosts_old_values(npu):
    x, copied, factors = torch.ones(4, device=npu.device), torch.zeros(4, device=npu.device), [2]
    graph, y = captured(lambda: copied.copy_(x).add_(1) * factors[0])
    x.fill_(4)
    factors[0] = 100
    graph.replay()
    assert y.tolist() == [10] * 4


def test_a_replay_is_queued(npu):
    x = torch.zeros(4, device=npu.device)
    graph, _ = captured(lambda: x.fill_(7))
    x.zero_()
    torch.npu.synchronize()
    graph.replay()
    with torch.npu.stream(torch.npu.Stream()):
        assert x.sum().item() == 0
    assert x.sum().item() == 28


def test_a_graph_keeps_the_memory_of_a_tensor_that_was_disposed_of(npu):
    def step():
        doubled = x * 2
        result = doubled + 1
        doubled.set_(x.new_empty(0))  # as vllm-ascend does between an expert's products
        return result

    x = torch.ones(1024, device=npu.device)
    before = torch.npu.memory_allocated()
    graph, y = captured(step)
    assert torch.npu.memory_allocated() - before == 2 * x.nbytes
    x.fill_(2)
    graph.replay()
    assert y.tolist() == [5] * 1024


@pytest.mark.parametrize(
    "forbidden", [lambda x: x.sum().item(), lambda x: x.cpu(), lambda x: torch.npu.synchronize()]
)
def test_the_host_cannot_wait_during_a_capture(npu, forbidden):
    x = torch.ones(4, device=npu.device)
    with pytest.raises(RuntimeError, match="capture"):
        captured(lambda: forbidden(x))
    assert not torch.npu.is_current_stream_capturing()
    forbidden(x)


def on_another_thread(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


def test_another_thread_cannot_poll_during_a_capture_unless_it_relaxes_the_mode(npu):
    def relaxed():
        with OnDevice(npu.device.index):
            return event.query()

    event = torch.npu.Stream().record_event()
    with pytest.raises(RuntimeError, match="while a graph is being captured"):
        captured(lambda: on_another_thread(event.query))
    assert captured(lambda: on_another_thread(relaxed))[1] is True


def test_another_threads_work_is_no_part_of_the_graph(npu):
    ours, theirs = torch.zeros(1, device=npu.device), torch.zeros(1, device=npu.device)
    graph, _ = captured(lambda: (ours.add_(1), on_another_thread(lambda: theirs.add_(1))))
    ours.zero_()
    graph.replay()
    assert (ours.item(), theirs.item()) == (1, 1)


def test_a_replay_waits_for_the_update_of_its_task_group(npu):
    def step():
        stream = torch.npu.current_stream()
        updated.wait(stream)
        updated.reset(stream)
        torch.npu.graph_task_group_begin(stream)
        x.fill_(1)
        return torch.npu.graph_task_group_end(stream), x * 2

    x, updated = torch.zeros(4, device=npu.device), torch.npu.ExternalEvent()
    graph, (group, y) = captured(step)
    graph.replay()
    with torch.npu.stream(torch.npu.Stream()) as side:
        torch.npu.graph_task_update_begin(side, group)
        x.fill_(5)
        torch.npu.graph_task_update_end(side)
        updated.record(side)
    assert y.tolist() == [10] * 4

    graph.replay()
    with pytest.raises(RuntimeError, match="would wait for ever"):
        torch.npu.synchronize()


@pytest.mark.slow
def test_a_vendors_operator_is_traced_whole_and_then_replayed(npu):
    def norm(x):
        return torch_npu.npu_rms_norm(x, weight, 0.0)[0] + 1

    def backend(traced, example_inputs):
        targets.extend(node.target for node in traced.graph.nodes)
        return traced.forward

    x, weight = torch.ones(1, 2, device=npu.device), torch.full([2], 3.0, device=npu.device)
    compiled, targets = torch.compile(norm, backend=backend, fullgraph=True), []
    assert compiled(x).tolist() == [[4, 4]]
    assert torch.ops.npu.npu_rms_norm in targets
    graph, y = captured(lambda: compiled(x))
    x.fill_(-2)
    graph.replay()
    assert y.tolist() == [[-2, -2]]


@pytest.mark.slow
@mock.patch.dict(os.environ)  # vllm-ascend sets variables, which later engines would inherit
def test_the_compiled_mode_is_what_vllm_chooses_by_itself(tiny_model):
    from vllm import EngineArgs

    default, named = (
        EngineArgs(model=str(tiny_model("dense")), **arguments).create_engine_config()
        for arguments in ({}, COMPILED)
    )
    assert default.compilation_config.cudagraph_mode.name == "FULL_AND_PIECEWISE"
    assert str(named.compilation_config) == str(default.compilation_config)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compilation", "is_eager"),
    [
        ({}, True),
        ({"cudagraph_mode": "FULL_DECODE_ONLY"}, True),
        ({"mode": 0, "cudagraph_mode": "PIECEWISE"}, True),
        ({"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}, False),
        ({"mode": 3}, False),
    ],
)
def test_an_engine_is_eager_unless_it_asks_for_graphs(tiny_model, compilation, is_eager):
    from vllm import EngineArgs

    from lmcache_ascend.testing.fake import startup

    arguments = EngineArgs(model=str(tiny_model("dense")), compilation_config=compilation)
    startup.adjust(arguments)
    assert arguments.enforce_eager == is_eager
