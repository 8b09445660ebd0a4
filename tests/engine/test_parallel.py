"""Data-parallel engines with pipeline stages, all on one host's store."""

import pytest

from lmcache_ascend import testing
from tests.engine.helpers import CHUNK, importing_env, serving, tokens

pytestmark = pytest.mark.engine


def ask(server, replica, prompt):
    body = {"prompt": prompt, "temperature": 0, "max_tokens": 2, "logprobs": 5}
    reply = server.post("/v1/completions", body, **{"X-data-parallel-rank": str(replica)})
    details = reply["usage"]["prompt_tokens_details"] or {}
    return details.get("cached_tokens", 0), reply["choices"][0]["logprobs"]


def test_what_one_replica_saves_the_other_restores_exactly(start_server, tiny_model):
    env = (testing.environment(devices=4) if testing.is_simulated() else {}) | importing_env()
    env = {name: value for name, value in env.items() if not name.startswith("LMCACHE_")}
    ranks = {"data_parallel_size": 2, "pipeline_parallel_size": 2, "api_server_count": 1}
    with serving(
        start_server, tiny_model("dense"), env, 1 / 32, enable_prompt_tokens_details=True, **ranks
    ) as server:
        prompt = tokens(2 * CHUNK + 9, seed=1)
        assert ask(server, 0, prompt)[0] == 0
        on_device = ask(server, 0, prompt)
        assert ask(server, 1, prompt) == on_device == (2 * CHUNK, on_device[1])
        status = server.store.wait_until_idle()
        assert [engine.ranks for engine in status.engines] == [[0, 1], [0, 1]]
        assert status.objects == 2 * 2  # each chunk once for each stage
