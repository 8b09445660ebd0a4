"""A server whose workers count their graphs' replays, and can hold the connector's copies back."""

import json
from collections import Counter
from pathlib import Path

import torch

from lmcache_ascend.testing import connector
from lmcache_ascend.testing.device import Npu
from lmcache_ascend.testing.engine import Completion
from lmcache_ascend.testing.modes import COMPILED
from lmcache_ascend.testing.store import wait_until
from tests.engine.helpers import (
    CHUNK,
    INT8_ERROR,
    assert_matches_transformers,
    importing_env,
    metric,
    tokens,
)
from tests.engine.test_families import block_digests

PROBED = COMPILED | {
    "max_num_seqs": 4,  # so that few sizes are captured
    "enable_prompt_tokens_details": True,
    "worker_extension_cls": f"{__name__}.Probe",
}
# A replayed decode step completes this prompt's chunk. With the answer appended, a hit leaves three
# tokens to compute, which a piecewise graph pads to four.
QUESTION = tokens(CHUNK - 2, seed=1)
SHORT = tokens(3, seed=2)


def tracing_env(folder):
    """With a compile cache of its own, a server always traces the model."""
    return importing_env() | {"VLLM_CACHE_ROOT": str(folder / "cache")}


def ask(server, prompt, replica=0, max_tokens=5):
    body = {"prompt": prompt, "temperature": 0, "max_tokens": max_tokens, "logprobs": 5}
    body |= {"ignore_eos": True, "return_token_ids": True, "return_tokens_as_token_ids": True}
    reply = server.post("/v1/completions", body, **{"X-data-parallel-rank": str(replica)})
    (choice,), details = reply["choices"], reply["usage"]["prompt_tokens_details"] or {}
    logprobs = [
        {int(token.removeprefix("token_id:")): value for token, value in candidates.items()}
        for candidates in choice["logprobs"]["top_logprobs"]
    ]
    cached = details.get("cached_tokens", 0)
    return Completion(choice["token_ids"], choice["text"], logprobs, prompt, cached, seconds=0)


def ask_again(server, expected, replica=0):
    """Asks for the prompt that another server gave this answer to."""
    return ask(server, expected.prompt_token_ids, replica, len(expected.token_ids))


def converse_with_no_connector(server, float_model):
    """A first turn, and a second that hits on the device. The first is checked for sense."""
    first = ask(server, QUESTION)
    second = ask(server, QUESTION + first.token_ids, max_tokens=3)
    assert (first.num_cached_tokens, second.num_cached_tokens) == (0, CHUNK)
    assert_matches_transformers(float_model, first, INT8_ERROR)
    return first, second


def call(server, method, *args):
    """Calls one of `Probe`'s methods in every worker. Returns the first one's result."""
    return server.post("/collective_rpc", {"method": method, "args": args})["results"][0]


def counts(server):
    """Each replica's counts. They come by file, since vLLM returns only the first's result."""
    folder = server.process.log.parent
    call(server, "write_counts", str(folder))
    return [Counter(json.loads(file.read_text())) for file in sorted(folder.glob("counts-*"))]


def wipe(server):
    wait_until(lambda: metric(server.get("/metrics"), "vllm:kv_cache_usage_perc") == 0, "no load")
    server.post("/reset_prefix_cache")
    call(server, "overwrite_caches")


class Probe:
    """Methods that vLLM adds to each worker, for /collective_rpc."""

    def start_counting(self):
        """Counts "full" and "piecewise" replays and "dummy" batches, and those during a copy."""
        full = list(self.model_runner.cudagraph_manager.graphs.values())
        replay, dummy_batch = torch.npu.NPUGraph.replay, self.execute_dummy_batch
        self.counts = Counter()
        self.connector_side = connector.worker_side()  # vLLM hides it during a dummy batch

        def count(what):
            self.counts[what] += 1
            self.counts.update(f"{what} during a {kind}" for kind in self.copies_in_flight())

        def counted_replay(graph):
            count("full" if graph in full else "piecewise")
            replay(graph)

        def counted_dummy_batch():
            count("dummy")
            dummy_batch()

        torch.npu.NPUGraph.replay, self.execute_dummy_batch = counted_replay, counted_dummy_batch

    def write_counts(self, folder):
        replica = self.parallel_config.data_parallel_rank
        Path(folder, f"counts-{replica}").write_text(json.dumps(self.counts))

    def copies_in_flight(self):
        side = self.connector_side
        if not hasattr(side, "saves"):  # the engine connector
            return []
        is_saving = any(save.transfer for save in side.saves.reading(None))
        return ["load"] * bool(side.loads) + ["save"] * is_saving

    def hold_copies_back(self):
        Npu().set(patience=1 << 30)

    def let_copies_run(self):
        Npu().set(patience=2)

    def capture_while_copies_run(self):
        """Keeps a capture open until the transfer thread has ended them. Returns a replay's result.

        vllm-ascend captures a piecewise graph that it lacks whenever a step needs it.
        """
        graph, x = torch.npu.NPUGraph(), torch.zeros(2, device=self.device)
        torch.npu.current_stream().synchronize()
        with torch.npu.stream(torch.npu.Stream()):
            graph.capture_begin()
            self.let_copies_run()
            y = x + 1
            wait_until(lambda: not self.copies_in_flight(), "the copies to end during a capture")
            graph.capture_end()
        x.fill_(2)
        graph.replay()
        return y.tolist()

    def block_digests(self):
        return [[digest.hex() for digest in blocks] for blocks in block_digests(self)]

    def overwrite_caches(self):
        with torch.inference_mode():
            connector.overwrite_caches(self)
