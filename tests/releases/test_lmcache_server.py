"""The recipe in vllm-ascend's manual: `lmcache server`, and the stock `LMCacheMPConnector`."""

from contextlib import ExitStack
from pathlib import Path

import pytest

from lmcache_ascend.testing.rig import DEEPSEEK, DENSE, Rig, prompt
from lmcache_ascend.testing.rig.compat import since
from tests.releases.helpers import LONG, eventually

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not since("0.22") or since("0.35"), reason="LMCache's connector imports on 0.22 to 0.30"
    ),
]

CHUNK = 128
HIT = len(LONG) // CHUNK * CHUNK
# From 0.30 a dense model's K and V alternate in one buffer, which LMCache refuses.
MODELS = {"mla": DEEPSEEK} | ({} if since("0.30") else {"dense": DENSE})
each_model = pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)


@pytest.fixture
def start(lmcache_server, npu):
    """`start(**options)` gives a rig. Afterwards the server must hold nothing of it."""
    with ExitStack() as running:
        yield lambda **options: running.enter_context(
            Rig(**lmcache_server.rig_options(), **options)
        )
    eventually(lmcache_server.is_idle)
    assert lmcache_server.status()["registered_gpu_ids"] == []
    assert "fake-npu-shared" not in Path(f"/proc/{lmcache_server.process.pid}/maps").read_text()
    assert "ERROR" not in lmcache_server.read_log()


@pytest.fixture
def warm(lmcache_server):
    """Leaves the prompts in the server, as so many new objects, and nowhere on the device."""

    def warm(rig, prompts, objects):
        expected = lmcache_server.count_objects() + objects
        requests = [rig.add(tokens) for tokens in prompts]
        rig.run()
        assert all(request.answered for request in requests)
        eventually(lambda: lmcache_server.count_objects() == expected)
        rig.forget()

    return warm


@each_model
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_repeated_prompt_is_restored(start, warm, lmcache_server, model, ranks):
    rig = start(model=model, tensor_parallel_size=ranks)
    warm(rig, [LONG], HIT // CHUNK * (1 if model is DEEPSEEK else ranks))
    request = rig.generate(LONG, max_tokens=3)
    assert request.restored == HIT
    assert f"the KV of npu:{ranks - 1} with the kernel copier" in lmcache_server.read_log()


@each_model
def test_hits_and_misses_at_once(start, warm, model):
    rig = start(model=model, tensor_parallel_size=2, max_num_batched_tokens=512)
    chunks = [1, 3, 5, 9, 14]
    prompts = [prompt(count * CHUNK + 20, seed=count) for count in chunks]
    warm(rig, prompts, sum(chunks) * (1 if model is DEEPSEEK else 2))
    requests = [rig.add(tokens, 4) for tokens in [prompt(700, seed=99), *prompts]]
    rig.run()
    assert all(request.answered for request in requests)
    assert [request.restored for request in requests] == [0, *(n * CHUNK for n in chunks)]


@each_model
def test_a_hit_goes_on_from_a_prefix_on_the_device(start, warm, model):
    rig = start(model=model)
    warm(rig, [LONG], HIT // CHUNK)
    assert rig.generate(LONG[: 3 * CHUNK + 1]).restored == 3 * CHUNK
    assert rig.generate(LONG, max_tokens=3).restored == HIT - 3 * CHUNK


@pytest.mark.skipif(not since("0.30"), reason="K and V lie apart before 0.30")
def test_lmcache_refuses_k_and_v_in_one_buffer_at_start_up(start):
    with pytest.raises(ValueError, match="dim-0 padding"):
        start(model=DENSE)
