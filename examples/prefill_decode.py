"""Starts a prefill engine and a decode engine, and takes two turns of a chat through both.

    python examples/prefill_decode.py MODEL [--remote-url valkey://HOST:6379] [-- VLLM_ARGUMENTS]

The engines share this host's store. With --remote-url each has a store of its own, as on two hosts.
With --beside, a transfer connector carries KV from prefill to decode, and this cache spares the
prefill engine the earlier turns:

    python examples/prefill_decode.py MODEL --beside examples/mooncake.json

With no NPU, put `lmcache-ascend simulate --` in front.
"""

import argparse
import contextlib
import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def transfer_config(role: str, beside: dict | None) -> dict:
    ours = {
        "kv_connector": "LMCacheAscendConnectorV1Dynamic",
        "kv_role": role,
        "kv_connector_module_path": "lmcache_ascend.integration.vllm.lmcache_ascend_connector_v1",
    }
    if beside is None:
        return ours
    # The first connector with a hit wins, and on the decode engine that should be the transfer.
    children = {"connectors": [beside[role], ours]}
    return {
        "kv_connector": "MultiConnector",
        "kv_role": role,
        "kv_connector_extra_config": children,
    }


def start(name: str, device: int, options: argparse.Namespace) -> tuple[subprocess.Popen, str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = os.environ | {"ASCEND_RT_VISIBLE_DEVICES": str(device)}
    if options.remote_url:
        env |= {"LMCACHE_REMOTE_URL": options.remote_url, "LMCACHE_ASCEND_STORE": name}
    beside = json.loads(options.beside.read_text()) if options.beside else None
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", options.model]
    command += ["--host", "127.0.0.1", "--port", str(port), "--enable-prompt-tokens-details"]
    command += ["--no-enable-prefix-caching"]  # so that any hit is a connector's
    command += ["--kv-transfer-config", json.dumps(transfer_config(ROLES[name], beside))]
    with open(f"{name}.log", "wb") as log:
        engine = subprocess.Popen(command + options.vllm, env=env, stdout=log, stderr=log)
    return engine, f"http://127.0.0.1:{port}"


def wait_until_healthy(name: str, engine: subprocess.Popen, url: str) -> None:
    while engine.poll() is None:
        with contextlib.suppress(OSError), LOOPBACK.open(f"{url}/health"):
            return
        time.sleep(1)
    sys.exit(f"The {name} engine did not start: see {name}.log")


def complete(name: str, url: str, **body: object) -> dict:
    data, headers = json.dumps(body | {"temperature": 0}), {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/completions", data.encode(), headers)
    with LOOPBACK.open(request) as response:
        reply = json.load(response)
    usage = reply["usage"]
    loaded = (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0)
    print(f"{name}: loaded {loaded} of {usage['prompt_tokens']} tokens", flush=True)
    return reply


def take_turn(urls: dict[str, str], prompt: str, has_transfer: bool) -> str:
    """What a proxy does: one token from the prefill engine, then the answer from the other."""
    params = {"do_remote_decode": True} if has_transfer else None
    first = complete(
        "prefill", urls["prefill"], prompt=prompt, max_tokens=1, kv_transfer_params=params
    )
    params = first.get("kv_transfer_params")
    if params:  # or the decode engine would report the prefill engine's hit in place of its own
        params.pop("remote_prefill_cached_tokens", None)
    reply = complete(
        "decode", urls["decode"], prompt=prompt, max_tokens=4, kv_transfer_params=params
    )
    return reply["choices"][0]["text"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--remote-url", help="a tier that both engines reach")
    parser.add_argument("--beside", type=Path, help="a transfer connector's config for each role")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    options = parser.parse_args(sys.argv[1:split], argparse.Namespace(vllm=sys.argv[split + 1 :]))
    with contextlib.ExitStack() as running:
        engines = {}
        for device, name in enumerate(ROLES):
            engine, _ = engines[name] = start(name, device, options)
            running.enter_context(engine)
            running.callback(engine.terminate)
        print("Starting two engines. Their logs are prefill.log and decode.log.", flush=True)
        for name, (engine, url) in engines.items():
            wait_until_healthy(name, engine, url)
        urls, chat = {name: url for name, (_, url) in engines.items()}, ""
        for question in "What came in?", "And what went out?":
            chat += "The tide came in, and the tide went out. " * 30 + question
            chat += take_turn(urls, chat, options.beside is not None)


if __name__ == "__main__":
    main()
