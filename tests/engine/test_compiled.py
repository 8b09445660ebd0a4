"""vLLM's default mode: compiled, with full graphs for decode steps and piecewise ones for the rest.

The oracle is the same server with no connector. No two requests share a step, since a batch's size
changes how its products round.
"""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from lmcache_ascend.testing.connector import ENGINE_CONNECTOR
from lmcache_ascend.testing.server import Server
from lmcache_ascend.testing.store import wait_until
from tests.engine.helpers import CHUNK, serving, tokens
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
from tests.engine.test_engine_connector import SETTINGS

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model("dense", quantization="W8A8")


@pytest.fixture(scope="module")
def plain(model, tiny_model, tmp_path_factory):
    """The answers with no connector."""
    folder = tmp_path_factory.mktemp("plain")
    with Server(model, log=folder / "log", env=tracing_env(folder), **PROBED) as server:
        first, second = converse_with_no_connector(server, tiny_model("dense"))
        cold = ask(server, tokens(CHUNK + 3, seed=3), max_tokens=2)
        hit, short = ask_again(server, cold), ask(server, SHORT, max_tokens=2)
    assert (cold.num_cached_tokens, hit.num_cached_tokens) == (0, CHUNK)
    return SimpleNamespace(first=first, second=second, cold=cold, hit=hit, short=short)


def assert_restored_by_graphs(server, expected):
    wipe(server)
    (before,) = counts(server)
    assert ask_again(server, expected) == expected
    replays = counts(server)[0] - before
    assert replays["piecewise"] == 5  # the pieces around four layers' attention, once each
    assert replays["full"] == len(expected.token_ids) - 1


@pytest.mark.fake_npu
def test_copies_disturb_neither_replays_nor_a_capture(start_server, model, tmp_path, plain):
    with (
        ThreadPoolExecutor(1) as client,
        serving(start_server, model, tracing_env(tmp_path), **PROBED) as server,
    ):
        assert "Starting torch.compile" in server.read_log()
        call(server, "start_counting")
        assert ask_again(server, plain.first) == plain.first
        wipe(server)

        call(server, "hold_copies_back")
        loading = client.submit(ask_again, server, plain.second)
        wait_until(lambda: call(server, "copies_in_flight") == ["load"], "the load")
        assert ask_again(server, plain.cold) == plain.cold
        wait_until(lambda: call(server, "copies_in_flight") == ["load", "save"], "the save")
        assert ask_again(server, plain.short) == plain.short
        (seen,) = counts(server)
        for graph in "full", "piecewise":
            assert seen[f"{graph} during a load"] and seen[f"{graph} during a save"], seen

        assert call(server, "copies_in_flight") == ["load", "save"]
        assert call(server, "capture_while_copies_run") == [3, 3]
        assert loading.result() == plain.second
        assert_restored_by_graphs(server, plain.hit)
        assert "being captured" not in server.read_log()


def test_the_engine_connector_as_kv_both(start_server, model, tmp_path, plain):
    ours, env = ENGINE_CONNECTOR | {"kv_role": "kv_both"}, tracing_env(tmp_path) | SETTINGS
    server = start_server(model, env=env, kv_transfer_config=ours, **PROBED)
    call(server, "start_counting")
    assert ask_again(server, plain.cold) == plain.cold
    assert_restored_by_graphs(server, plain.hit)
    assert "being captured" not in server.read_log()
