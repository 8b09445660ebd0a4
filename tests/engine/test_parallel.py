"""Data-parallel engines, with pipeline stages or experts, all on one host's store."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from lmcache_ascend import testing
from lmcache_ascend.testing.store import wait_until
from tests.engine.helpers import CHUNK, importing_env, serving, tokens
from tests.engine.probe import (
    PROBED,
    SHORT,
    ask,
    ask_again,
    call,
    converse_with_no_connector,
    counts,
    tracing_env,
    wipe,
)

pytestmark = pytest.mark.engine


def test_what_one_replica_saves_the_other_restores_exactly(start_server, tiny_model):
    env = (testing.environment(devices=4) if testing.is_simulated() else {}) | importing_env()
    env = {name: value for name, value in env.items() if not name.startswith("LMCACHE_")}
    ranks = {"data_parallel_size": 2, "pipeline_parallel_size": 2, "api_server_count": 1}
    with serving(
        start_server, tiny_model("dense"), env, 1 / 32, enable_prompt_tokens_details=True, **ranks
    ) as server:
        prompt = tokens(2 * CHUNK + 9, seed=1)
        assert ask(server, prompt, max_tokens=2).num_cached_tokens == 0
        on_device = ask(server, prompt, max_tokens=2)
        assert on_device.num_cached_tokens == 2 * CHUNK
        assert ask_again(server, on_device, replica=1) == on_device
        status = server.store.wait_until_idle()
        assert [engine.ranks for engine in status.engines] == [[0, 1], [0, 1]]
        assert status.objects == 2 * 2  # each chunk once for each stage


@pytest.mark.fake_npu
def test_deepseek_with_expert_parallelism_and_one_replica_idle(start_server, tiny_model, tmp_path):
    """In W8A8 with MTP, compiled. An idle replica runs dummy batches, to serve its experts."""
    model = tiny_model("mtp", quantization="W8A8")
    arguments = PROBED | {
        "data_parallel_size": 2,
        "enable_expert_parallel": True,
        "api_server_count": 1,
        "max_num_seqs": 2,
        "num_gpu_blocks_override": 33,
        "speculative_config": {"method": "mtp", "num_speculative_tokens": 1},
    }
    with start_server(model, env=tracing_env(tmp_path / "plain"), **arguments) as server:
        first, second = converse_with_no_connector(server, tiny_model("mtp"))
        short = ask(server, SHORT, replica=1, max_tokens=2)
        computed = call(server, "block_digests")

    with (
        ThreadPoolExecutor(1) as client,
        serving(start_server, model, tracing_env(tmp_path), **arguments) as server,
    ):
        assert "Expert parallelism is enabled" in server.read_log()
        call(server, "start_counting")
        assert ask_again(server, first) == first
        wipe(server)

        call(server, "hold_copies_back")
        loading = client.submit(ask_again, server, second)
        wait_until(lambda: counts(server)[0]["dummy during a load"], "the load")
        idle = counts(server)[1]["dummy"]
        wait_until(lambda: counts(server)[1]["dummy"] > idle, "the idle replica's dummy batches")
        assert ask_again(server, short, replica=1) == short
        assert not loading.done()
        call(server, "let_copies_run")
        assert loading.result() == second

        assert ask_again(server, second, replica=1) == second
        for seen in counts(server):
            assert seen["full"] and seen["piecewise"], seen
        restored = call(server, "block_digests")

    # A wrong draft is only rejected, so no answer shows whether MTP's own layer was restored.
    assert len(computed) == 2 * 5  # the latent and the rope of four layers and of MTP's
    for before, after in zip(computed, restored, strict=True):
        assert len(set(before[1:3]) & set(after)) == 2  # the chunk's two blocks
