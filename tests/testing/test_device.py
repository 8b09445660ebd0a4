"""The fake's memory, operators, counters and chips."""

import mmap

import psutil
import pytest
import torch

from lmcache_ascend.testing import emulator

pytestmark = pytest.mark.fake_npu

PAGEABLE, DEVICE, PINNED = range(3)


def kind_of(address):
    return emulator.load().lib.emu_kind_of(address)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_fresh_memory_holds_poison(npu, dtype):
    assert torch.empty(9, dtype=dtype, device=npu.device).isnan().all()
    assert torch.empty(9, dtype=dtype, pin_memory=True).isnan().all()


def test_a_huge_buffer_holds_poison_and_costs_only_what_is_written(npu):
    before = psutil.Process().memory_info().rss
    cache = torch.empty((5 << 30) + 3, dtype=torch.int8, device=npu.device)
    cache[:4] = 1
    assert cache[:5].tolist() == [1, 1, 1, 1, -1]
    assert cache[16 << 20].item() == cache[-1].item() == -1
    assert kind_of(cache[-1:].data_ptr()) == DEVICE
    assert psutil.Process().memory_info().rss - before < 1 << 28


def test_the_runtime_knows_memory_for_as_long_as_a_view_of_it_lives(npu):
    before = torch.npu.memory_allocated()
    views = [(torch.ones(64, device=npu.device) * 2)[8:], torch.ones(64).pin_memory()[8:]]
    addresses = [view.data_ptr() for view in views]
    assert [kind_of(address) for address in addresses] == [DEVICE, PINNED]
    assert torch.npu.memory_allocated() == before + 256
    views.clear()
    assert [kind_of(address) for address in addresses] == [PAGEABLE, PAGEABLE]
    assert torch.npu.memory_allocated() == before


def test_devices_do_not_mix(npu):
    x = torch.ones(4, device=npu.device)
    for other in torch.ones(4), torch.ones(4, device="npu:1"):
        with pytest.raises(RuntimeError, match="same device"):
            x + other
    with pytest.raises(TypeError, match="npu"):
        x.numpy()
    with pytest.raises(RuntimeError, match="Invalid device"):
        torch.ones(4, device="npu:2")
    assert (x.to("npu:1") * torch.tensor(2)).tolist() == [2] * 4


@pytest.mark.parametrize(
    "compute",
    [
        lambda x: x.T.contiguous().view(torch.int32),
        lambda x: x.as_strided((2, 3), (7, 2), 1).clone(),
        lambda x: torch.cat([x, x * 2]).sort(0, descending=True).values,
        lambda x: x.index_copy_(0, torch.tensor([2, 0], device=x.device), x[:2].clone()),
        lambda x: torch.index_select(x, 0, torch.tensor([3], device=x.device), out=x.new_empty(0)),
        lambda x: x[torch.tensor([1, 3])],
        lambda x: x[x > 20],
        lambda x: (x.bfloat16() @ x.bfloat16().T).float(),
        lambda x: x.resize_(30)[:24],
        lambda x: x[:0].sum(0),
    ],
)
def test_operators_agree_with_the_cpu(npu, compute):
    x = torch.arange(24.0).view(4, 6)
    result = compute(x.to(npu.device))
    assert result.device == npu.device
    assert torch.equal(result.cpu(), compute(x))


def test_a_host_index_is_read_when_the_operator_is_submitted(npu):
    x, index = torch.zeros(3, device=npu.device), torch.tensor([0])
    x[index] = torch.ones(1, device=npu.device)
    index[0] = 2
    assert x.tolist() == [1, 0, 0]


@pytest.mark.parametrize("no_bytes", [0, 1])
def test_transfers_are_counted_whether_or_not_bytes_move(npu, no_bytes):
    cache = torch.ones(4, 64, dtype=torch.int8, device=npu.device)
    pool = torch.frombuffer(mmap.mmap(-1, mmap.PAGESIZE), dtype=torch.int8).view(-1, 64)
    torch.ops._C_ascend.register_pinned_host_mmap(pool)
    sources, targets = (torch.tensor([row.data_ptr() for row in t[:3]]) for t in (cache, pool))
    npu.reset()
    npu.set(no_bytes=no_bytes)
    with torch.npu.stream(torch.npu.Stream()):
        torch.ops._C_ascend.swap_blocks_batch(sources, targets, torch.tensor([64] * 3), 1)
        pool[3].copy_(cache[3], non_blocking=True)
        pool[4, :4].copy_(cache[:, 0], non_blocking=True)
    assert pool.sum() == 0
    torch.npu.synchronize()
    torch.ops._C_ascend.unregister_pinned_host_mmap(pool)
    assert pool.sum() == (0 if no_bytes else 260)
    assert (npu.counters()["submissions"], npu.counters()["d2h_bytes"]) == (5, 260)


def test_a_host_pointer_is_refused_where_a_device_pointer_belongs(npu):
    host = torch.zeros(2, 64, pin_memory=True)
    source, target = (torch.tensor([row.data_ptr()]) for row in host)
    with pytest.raises(RuntimeError, match="error code"):
        torch.ops._C_ascend.swap_blocks_batch(source, target, torch.tensor([64]), 1)
        torch.npu.synchronize()


@pytest.mark.parametrize(("chip", "versions"), [(2, range(220, 226)), (3, range(250, 256))])
def test_chips(npu, chip, versions):
    npu.set(chip=chip, cores=40)
    assert torch.npu.get_soc_version() in versions
    assert torch.npu.get_device_name().startswith({2: "Ascend910B", 3: "Ascend910_93"}[chip])
    assert torch.npu.get_device_properties(0).vector_core_num == 40


def test_a_reset_undoes_switches_counters_and_the_current_stream(npu):
    torch.npu.set_stream(torch.npu.Stream())
    torch.ones(4, device=npu.device).cpu()
    npu.set(capturing=1)
    npu.reset()
    assert not torch.npu.is_current_stream_capturing()
    assert torch.npu.current_stream() == torch.npu.default_stream()
    assert npu.counters()["submissions"] == npu.counters()["operators"] == 0


def test_a_format_tag_follows_views(npu):
    import torch_npu

    plain = torch.ones(4, 4, device=npu.device)
    assert torch_npu.get_npu_format(torch_npu.npu_format_cast(plain, 29)[1]) == 29
    assert torch_npu.get_npu_format(plain) == 2


def test_a_device_without_an_index_is_the_current_one(npu):
    with torch.npu.device(1), torch.device("npu"):
        made = [torch.tensor(1.0), torch.ones(1), torch.ones(1, device="cpu").to("npu")]
    assert {str(tensor.device) for tensor in made} == {"npu:1"}


@pytest.mark.parametrize(
    "compute",
    [lambda x: x % 2, lambda x: x % x.add(2), lambda x: x & 1, lambda x: x.clone().fmod_(3)],
)
def test_an_operator_takes_a_number_in_place_of_a_tensor(npu, compute):
    values = torch.arange(7, dtype=torch.int32)
    torch.testing.assert_close(compute(values.to(npu.device)).cpu(), compute(values))
