"""LMCacheAscendEngineConnector in full engines, beside LMCache's controller and a real Valkey."""

import json
import os
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from lmcache_ascend.testing import connector, remotes
from lmcache_ascend.testing.connector import ENGINE_CONNECTOR
from lmcache_ascend.testing.engine import DECODE_GRAPHS
from lmcache_ascend.testing.process import LoggedProcess
from lmcache_ascend.testing.store import wait_until
from tests.engine.helpers import (
    CHUNK,
    assert_restored_exactly,
    importing_env,
    metric,
    tokens,
)

pytestmark = pytest.mark.engine

SETTINGS = {
    "LMCACHE_MAX_LOCAL_CPU_SIZE": "0.1",
    "LMCACHE_LOOKUP_TIMEOUT_MS": "60000",
    "LMCACHE_ASCEND_STRICT": "1",
}
PROMPT = tokens(2 * CHUNK + 9, seed=1)
MEMORY, DISK = "LocalCPUBackend", "LocalDiskBackend"


def test_dense_at_tp_2_restores_a_device_hit_exactly(start_engine, tiny_model):
    """With no PYTHONHASHSEED, so each of the three processes would hash in its own way."""
    options = {"kv_transfer_config": ENGINE_CONNECTOR, "tensor_parallel_size": 2}
    engine = start_engine(tiny_model("dense"), env=SETTINGS | importing_env(), **options)
    assert_restored_exactly(engine, PROMPT, 2 * CHUNK)
    assert_restored_exactly(engine, {"prompt_token_ids": PROMPT, "cache_salt": "a"}, 2 * CHUNK)


def test_one_rank_with_decode_graphs_and_a_sleep(start_engine, tiny_model):
    options = DECODE_GRAPHS | {"max_num_seqs": 1, "enable_sleep_mode": True}  # one size to capture
    options["additional_config"] = {"weight_nz_mode": 0}  # vllm-ascend wakes up in no other mode
    engine = start_engine(
        tiny_model("mla"), env=SETTINGS, kv_transfer_config=ENGINE_CONNECTOR, **options
    )
    assert_restored_exactly(engine, PROMPT, 2 * CHUNK)
    engine.call(lambda llm: (llm.sleep(1), llm.wake_up()))
    assert_restored_exactly(
        engine, PROMPT, 2 * CHUNK
    )  # the weights may have changed, so it is cold


class Hands:
    """Methods that vLLM adds to each worker, for /collective_rpc."""

    def overwrite_caches(self):
        connector.overwrite_caches(self)


class Controller:
    """LMCache's own, as production-stack's router calls it."""

    def __init__(self, folder):
        self.port, self.pull, self.reply = remotes.free_ports(3)
        ports = json.dumps({"pull": self.pull, "reply": self.reply})
        command = [sys.executable, "-m", "lmcache.inprocess.v1.api_server", "--host", remotes.HOST]
        command += ["--port", str(self.port), "--monitor-ports", ports]
        env = os.environ | {"PYTHONHASHSEED": "0", "LMCACHE_TRACK_USAGE": "false"}
        self.process = LoggedProcess(command, folder / "controller.log", env)

    def post(self, path, **body):
        headers = {"Content-Type": "application/json"}
        url = f"http://{remotes.HOST}:{self.port}{path}"
        return json.loads(fetch(urllib.request.Request(url, json.dumps(body).encode(), headers)))

    def is_up(self):
        with suppress(OSError):
            return self.post("/lookup", tokens=[1])

    def settings(self, name):
        return {
            "enable_controller": True,
            "lmcache_instance_id": name,
            "controller_pull_url": f"{remotes.HOST}:{self.pull}",
            "controller_reply_url": f"{remotes.HOST}:{self.reply}",
            "lmcache_worker_ports": remotes.free_ports(1),
        }

    def close(self):
        self.process.end(0)


def fetch(request):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(request, timeout=60) as response:
        return response.read().decode()


def ask(server, prompt=PROMPT):
    body = {"prompt": prompt, "temperature": 0, "max_tokens": 2, "logprobs": 5}
    reply = server.post("/v1/completions", body)
    details = reply["usage"]["prompt_tokens_details"] or {}
    return details.get("cached_tokens", 0), reply["choices"][0]["logprobs"]


def wipe(server):
    server.post("/reset_prefix_cache")
    server.post("/collective_rpc", {"method": "overwrite_caches"})


def test_lmcaches_services_on_mla_at_tp_2(request, start_server, tiny_model, tmp_path):
    if remotes.passes_in_own_network(request):  # a controller's worker listens on every interface
        return
    valkey = remotes.Valkey(tmp_path, config=['requirepass ""'])  # LMCache swaps name and password
    with closing(valkey), closing(Controller(tmp_path)) as controller:
        valkey.start()
        wait_until(controller.is_up, "the controller", 300)
        (api_port,), metrics = remotes.free_ports(1), tmp_path / "metrics"
        metrics.mkdir()
        settings = controller.settings("npu") | {
            "local_disk": str(tmp_path / "disk"),
            "max_local_disk_size": 1,
            "remote_url": f"valkey://{remotes.HOST}:{valkey.port}",
            "internal_api_server_enabled": True,
            "internal_api_server_host": remotes.HOST,
            "internal_api_server_port_start": api_port,
            "extra_config": {"save_only_first_rank": True},
        }
        (file := tmp_path / "lmcache.yaml").write_text(json.dumps(settings))
        env = {"LMCACHE_CONFIG_FILE": str(file), "PROMETHEUS_MULTIPROC_DIR": str(metrics)}
        server = start_server(
            tiny_model("mla"),
            env=SETTINGS | importing_env() | env | {"PYTHONHASHSEED": "0"},
            kv_transfer_config=ENGINE_CONNECTOR,
            tensor_parallel_size=2,
            enable_prompt_tokens_details=True,
            worker_extension_cls=f"{__name__}.Hands",
        )

        def located():
            return controller.post("/lookup", tokens=PROMPT)["layout_info"].get("npu")

        def clear():
            return controller.post("/clear", instance_id="npu", location=MEMORY)["num_tokens"]

        def restored():
            wipe(server)
            return ask(server)

        assert ask(server)[0] == 0
        on_device = ask(server)
        assert restored() == on_device == (2 * CHUNK, on_device[1])
        wait_until(lambda: (located() or [0])[-1] == 2 * CHUNK, "the controller's lookup", 60)

        wait_until(lambda: valkey.run("DBSIZE").strip() != "0", "Valkey", 60)
        wait_until(lambda: len(list((tmp_path / "disk").iterdir())) == 2, "the disk", 60)
        assert clear() == 2 * CHUNK
        assert restored() == on_device  # from the disk
        assert clear() == 2 * CHUNK
        for path in (tmp_path / "disk").iterdir():
            path.unlink()
        assert restored()[0] == 0  # this lookup finds the files gone, and the chunks are saved anew

        # With the disk bypassed through the internal API server, only Valkey is left.
        api = f"http://{remotes.HOST}:{api_port + 1}"
        fetch(urllib.request.Request(f"{api}/bypass/add?backend_name={DISK}", method="PUT"))
        cleared = []
        wait_until(lambda: cleared.append(clear()) or sum(cleared) == 2 * CHUNK, "a clear", 60)
        valkey.take_command_counts()
        assert restored() == on_device
        assert valkey.take_command_counts()["get"] >= 2

        pin = controller.post("/pin", instance_id="npu", location=MEMORY, tokens=PROMPT)
        assert (pin["num_tokens"], clear()) == (2 * CHUNK, 0)

        prompts = [tokens(CHUNK + 5, seed) for seed in range(10, 26)]
        with ThreadPoolExecutor(16) as clients:
            assert {hit for hit, _ in clients.map(lambda p: ask(server, p), prompts)} == {0}
            wipe(server)
            assert {hit for hit, _ in clients.map(lambda p: ask(server, p), prompts)} == {CHUNK}

        def hit_tokens():
            return metric(server.get("/metrics"), "lmcache:num_hit_tokens_total", worker_id=0)

        wait_until(lambda: hit_tokens() == 3 * 2 * CHUNK + 16 * CHUNK, "LMCache's metrics", 60)
