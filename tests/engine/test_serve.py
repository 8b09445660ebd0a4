"""`vllm serve` at TP=2 over HTTP: a hit, its metrics, and 32 clients through each fault."""

import contextlib
import http.client
import json
import os
import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from lmcache_ascend.cli.main import main
from lmcache_ascend.client.store_client import StoreClient
from lmcache_ascend.core.groups import ObjectExtent
from lmcache_ascend.protocol.messages import (
    Attach,
    Commit,
    GroupShape,
    Hello,
    Lookup,
    LookupReply,
    NewObject,
    Reserve,
    Reserved,
    Shard,
    Share,
    Welcome,
)
from lmcache_ascend.testing import connector
from lmcache_ascend.testing.device import Npu
from lmcache_ascend.testing.server import Server
from lmcache_ascend.testing.store import PrivateStore, wait_until
from tests.engine.helpers import CHUNK, ROOT, importing_env, metric, tokens

pytestmark = [pytest.mark.engine, pytest.mark.basic]

OURS = "vllm:lmcache_ascend_"
PROMPTS = [tokens(CHUNK + 5, seed) for seed in range(32)]


class Hands:
    """Methods that vLLM adds to each worker, for /collective_rpc."""

    def overwrite_caches(self):
        connector.overwrite_caches(self)

    def hold_copies_back(self):
        Npu().set(patience=1 << 30)

    def let_copies_run(self):
        Npu().set(patience=2)


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    with (
        contextlib.closing(PrivateStore(pool_gib=1 / 16)) as store,
        Server(
            tiny_model("dense"),
            log=tmp_path_factory.mktemp("serve") / "vllm.log",
            env=store.env | importing_env() | {"LMCACHE_ASCEND_STRICT": "1"},
            kv_transfer_config=connector.KV_TRANSFER_CONFIG,
            tensor_parallel_size=2,
            dtype="float32" if Npu().is_fake else "auto",
            max_num_seqs=32,
            max_num_batched_tokens=2048,
            enable_prompt_tokens_details=True,
            worker_extension_cls=f"{__name__}.Hands",
        ) as running,
    ):
        running.store, running.first_metrics = store, running.get("/metrics")
        yield running


def body(prompt, **fields):
    return {"prompt": prompt, "temperature": 0, "max_tokens": 1, "logprobs": 5} | fields


def ask(server, prompt, **fields):
    """The first token's likeliest candidates, and the tokens that were not computed."""
    reply = server.post("/v1/completions", body(prompt, return_tokens_as_token_ids=True, **fields))
    cached = (reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)
    return reply["choices"][0]["logprobs"]["top_logprobs"][0], cached


def wipe(server):
    wait_until(lambda: metric(server.get("/metrics"), "vllm:kv_cache_usage_perc") == 0, "no load")
    server.post("/reset_prefix_cache")
    server.post("/collective_rpc", {"method": "overwrite_caches"})


@pytest.fixture(scope="module")
def crowd(server):
    """Has all 32 clients ask at once, checks their answers, and says how many were hits."""
    with ThreadPoolExecutor(len(PROMPTS)) as clients:
        cold = list(clients.map(lambda prompt: ask(server, prompt), PROMPTS))
        assert [cached for _, cached in cold] == [0] * len(PROMPTS)

        def run(meanwhile=lambda: None, askers=range(len(PROMPTS))):  # noqa: B008
            wipe(server)
            replies = {i: clients.submit(ask, server, PROMPTS[i]) for i in askers}
            meanwhile()
            for i, reply in replies.items():
                # Batches differ from the cold run's, so the last bits may.
                best, expected = max(reply.result()[0].values()), max(cold[i][0].values())
                assert best == pytest.approx(expected, abs=1e-3 if Npu().is_fake else 0.1)
            return sum(reply.result()[1] == CHUNK for reply in replies.values())

        yield run


def assert_caching_resumes(server, seed, record_property):
    prompt, start = tokens(CHUNK + 1, seed), time.monotonic()

    def hits():
        server.post("/reset_prefix_cache")
        return ask(server, prompt)[1] == CHUNK

    wait_until(hits, "a hit")
    record_property("seconds_until_a_hit", time.monotonic() - start)
    server.store.wait_until_idle()


def test_the_store_is_up_before_the_first_request(server):
    assert metric(server.first_metrics, "vllm:prompt_tokens_total") == 0
    assert metric(server.first_metrics, OURS + "store_up") == 1


def test_a_repeat_over_http_equals_a_device_hit(server):
    prompt = tokens(3 * CHUNK + 9, seed="http")
    assert ask(server, prompt)[1] == 0
    on_device = ask(server, prompt)
    wipe(server)
    assert ask(server, prompt) == on_device == (on_device[0], 3 * CHUNK)


def test_metrics_explain_each_token_and_hold_all_that_the_dashboard_names(server):
    before, prompt = server.get("/metrics"), tokens(2 * CHUNK + 9, seed="metrics")
    ask(server, prompt[:6])
    ask(server, prompt)
    wipe(server)
    ask(server, prompt)

    def gained(name, **labels):
        return metric(server.get("/metrics"), name, **labels) - metric(before, name, **labels)

    wait_until(lambda: gained(OURS + "asked_tokens_total") == 6 + 2 * len(prompt), "the counts")
    assert gained(OURS + "hit_tokens_total", tier="memory") == 2 * CHUNK
    for reason, count in {"too_short": 6, "never_seen": 2 * CHUNK, "partial_chunk": 18}.items():
        assert gained(OURS + "missed_tokens_total", reason=reason) == count
    assert gained(OURS + "moved_bytes_total", direction="load") > 0
    assert gained("vllm:prompt_tokens_cached_by_source_total", source="host") == 2 * CHUNK
    text = server.get("/metrics")
    assert metric(text, OURS + "limit_bytes", tier="memory") == 2 * 2**30 / 16
    assert metric(text, OURS + "store_up") == 1
    dashboard = (ROOT / "examples/grafana-dashboard.json").read_text()
    named = set(re.findall(r"vllm:\w+", dashboard))
    assert named and named <= set(re.findall(r"^# TYPE (\S+)", text, re.MULTILINE))


def test_warm_stores_and_pins_a_file_of_prompts_for_one_tenant(server, tmp_path, capsys):
    prompt, text = tokens(CHUNK + 5, seed="warm"), "0123456789" * 26  # a token for each digit
    file = tmp_path / "prompts.jsonl"
    lines = [{"body": {"prompt": prompt, "stream": True}}, text]
    file.write_text("\r\n".join(map(json.dumps, lines)), encoding="utf-8-sig")
    warm = ["warm", "--url", server.url, "--salt", "tenant", "--pin-id", "manual"]
    assert main([*warm, "--role", "system", "--pin", "1h", str(file)]) == 0
    assert "Sent 2 of 2 prompts" in capsys.readouterr().out
    server.store.wait_for(lambda status: status.pins.used_bytes, "the pin")

    wipe(server)
    assert ask(server, prompt, cache_salt="tenant")[1] == CHUNK
    chat = [{"role": "system", "content": text}, {"role": "user", "content": "Why?"}]
    request = {"messages": chat, "max_tokens": 1, "cache_salt": "tenant"}
    usage = server.post("/v1/chat/completions", request)["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == CHUNK
    assert main(["status", "--store", str(server.store.directory / "default")]) == 0
    assert "1 pin" in capsys.readouterr().out

    assert main([*warm, "--unpin"]) == 0
    server.store.wait_for(lambda status: not status.pins.count, "the pin to end")


def test_warm_names_the_line_that_the_server_refuses(server, tmp_path, capsys):
    (file := tmp_path / "prompts.txt").write_text("short\n\n" + "9" * 5000)
    assert main(["warm", "--url", server.url, str(file)]) == 1
    out, err = capsys.readouterr()
    assert "Sent 1 of 2 prompts" in out and "prompts.txt, line 3: " in err and "4096" in err


def test_the_crowd_hits(crowd):
    assert crowd() == len(PROMPTS)


def test_a_stopped_store_costs_misses_only(server, crowd, record_property):
    pid = server.store.status().pid
    os.kill(pid, signal.SIGSTOP)
    try:
        assert crowd() == 0
    finally:
        os.kill(pid, signal.SIGCONT)
    assert metric(server.get("/metrics"), OURS + "missed_tokens_total", reason="deadline") > 0
    assert_caching_resumes(server, "stopped", record_property)


def test_half_of_the_clients_hang_up(server, crowd):
    def cancel_the_others():
        for prompt in PROMPTS[16:]:
            with contextlib.closing(http.client.HTTPConnection(server.url[7:])) as connection:
                request = json.dumps(body(prompt, max_tokens=2000, ignore_eos=True, stream=True))
                headers = {"Content-Type": "application/json"}
                connection.request("POST", "/v1/completions", request, headers)
                assert connection.getresponse().status == 200

    assert crowd(cancel_the_others, range(16)) == 16
    wipe(server)
    server.store.wait_until_idle()


def test_a_killed_store_costs_misses_only(server, crowd, record_property):
    crowd(server.store.kill)
    assert_caching_resumes(server, "killed", record_property)


@contextlib.contextmanager
def other_engine(store):
    """A bare client of the store. Yields a function that sends a message and awaits an answer."""
    with contextlib.closing(StoreClient(store.settings(), Hello("x", "x"), 2)) as client:

        def exchange(message, answer):
            if message:
                client.send(message)
            return wait_until(
                lambda: next((m for m in client.receive(1) if isinstance(m, answer)), None), "it"
            )

        welcome = exchange(None, Welcome)
        os.close(welcome.pool_fd)
        shape = GroupShape(0, ObjectExtent(1), welcome.pool_bytes // 16)
        shard = Shard(b"x" * 32, (shape,), "x")
        exchange(Attach(welcome.generation, 0, shard), Share)
        yield client, exchange


def test_a_pool_full_of_leases_costs_saves_only(server, crowd, record_property):
    keys = [bytes([i]) * 32 for i in range(17)]
    with other_engine(server.store) as (client, exchange):
        wanted = [NewObject(keys[i + 1], i, 0, keys[i] if i else b"") for i in range(16)]
        exchange(Reserve(0, wanted), Reserved)
        client.send(Commit(0, True))
        assert exchange(Lookup(0, (0,), 0, keys[1:], 0), LookupReply).end_chunk == 16
        assert crowd() == crowd() == 0
        assert metric(server.get("/metrics"), OURS + "dropped_objects_total", reason="pool_full")
    assert_caching_resumes(server, "leases", record_property)


@pytest.mark.fake_npu
@pytest.mark.parametrize("mode", ["abort", "wait"])
def test_a_pause_for_new_weights_during_a_load_leaves_no_old_kv(server, mode):
    loading, bystander = (tokens(CHUNK + 5, seed=f"{mode} {n}") for n in range(2))
    for prompt in loading, bystander:
        ask(server, prompt)
    wipe(server)
    with ThreadPoolExecutor(2) as clients:
        server.post("/collective_rpc", {"method": "hold_copies_back"})
        clients.submit(ask, server, loading)
        wait_until(lambda: metric(server.get("/metrics"), "vllm:kv_cache_usage_perc"), "a load")
        pause = clients.submit(server.post, f"/pause?mode={mode}")
        wait_until(lambda: "true" in server.get("/is_paused"), "the pause to begin")
        assert not pause.done()
        server.post("/collective_rpc", {"method": "let_copies_run"})
        assert pause.result()["status"] == "paused"
        server.post("/resume")
    assert [ask(server, prompt)[1] for prompt in (loading, bystander)] == [0, 0]
    wipe(server)
    assert ask(server, bystander)[1] == CHUNK


@pytest.mark.fake_npu
def test_a_killed_engine_lets_go_of_everything_and_publishes_nothing_unwritten(server):
    """The last test: it ends the server."""
    stored = tokens(CHUNK + 1, seed="stored")
    ask(server, stored)
    wipe(server)
    with other_engine(server.store), ThreadPoolExecutor(1) as client:
        before = server.store.wait_until_idle()
        server.post("/collective_rpc", {"method": "hold_copies_back"})
        ask(server, tokens(CHUNK + 1, seed="half written"))
        client.submit(ask, server, stored)
        server.store.wait_for(lambda status: status.leases and status.reservations == 2)
        server.process.end(0)
        after = server.store.wait_until_idle()
        # In a full pool, the reservation has evicted an object.
        evicted = after.counts.get("evicted_objects", 0) - before.counts.get("evicted_objects", 0)
        assert after.objects == before.objects - evicted
        assert after.counts["saved_objects"] == before.counts["saved_objects"]
    assert "KV caching is off" not in server.read_log()
