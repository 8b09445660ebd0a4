"""Counts what long hits and a miss ask of a real Valkey, which it starts on loopback."""

import dataclasses
import importlib.util
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from lmcache_ascend.bench.metered import CHUNK_TOKENS
from lmcache_ascend.bench.paced_engine import new_host, new_prompts, restored_tokens, serve
from lmcache_ascend.bench.results import Result, compare
from lmcache_ascend.bench.shapes import TINY
from lmcache_ascend.bench.store import wait_until
from lmcache_ascend.testing.proxies import TcpProxy

_HOST = "127.0.0.1"
_LATENCY_SECONDS = 0.0005
# Objects of 16 KiB, since the server and the pool must each hold all of them.
SMALL_SHARDS = dataclasses.replace(
    TINY,
    model={**TINY.model, "num_hidden_layers": 1, "max_position_embeddings": 1 << 18}
    | {"num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 16},
    ranks=8,
    shards=8,
)


def valkey(quick: bool) -> Iterator[Result]:
    """Gives no rows where Valkey or its client is not installed."""
    folders = os.pathsep.join([f"{sys.prefix}/servers/bin", os.environ.get("PATH", "")])
    program = shutil.which("valkey-server", path=folders)
    if not (program and importlib.util.find_spec("glide_sync")):
        print("left out: it needs valkey-server and valkey-glide-sync", end="", file=sys.stderr)
        return
    length = 16384 if quick else 131072
    prompts, tokens = new_prompts(4, length), 4 * length
    sizes = 2 * SMALL_SHARDS.shards * SMALL_SHARDS.bytes_of(tokens), length + 8192, 8192
    with (
        _server(program) as (port, client),
        closing(TcpProxy(port, None, _LATENCY_SECONDS)) as proxy,
    ):
        url = f"valkey://{_HOST}:{proxy.port}"
        with new_host(SMALL_SHARDS, *sizes, remote_url=url) as (engine, store):
            for each in prompts:
                engine.serve(each)
                store.wait_until_idle()
        with new_host(SMALL_SHARDS, *sizes, remote_url=url) as (engine, store):
            serve(engine, new_prompts(1, 4096))
            store.wait_until_idle()
            before = _commands(client)
            restored = restored_tokens(serve(engine, prompts))
            store.wait_until_idle()
            commands, proxy.round_trips = _commands(client) - before - 1, 0
            engine.rig.add(new_prompts(1, 4096)[0], kv_transfer_params={"lmcache.skip_save": True})
            engine.settle()
            round_trips = proxy.round_trips
    name, objects = (
        f"four {length // 1024}k-token hits",
        SMALL_SHARDS.shards * tokens // CHUNK_TOKENS,
    )
    yield compare(
        f"Restored of {name} from Valkey", "tokens", [restored], {"all": [tokens]}, at_least=1.0
    )
    yield compare(
        "Valkey commands for them, at 8 shards",
        "commands",
        [commands],
        {"objects": [objects]},
        at_most=1.2,
    )
    yield compare(
        "Round trips to Valkey for a miss", "round trips", [round_trips], {"one": [1]}, at_most=1.0
    )


@contextmanager
def _server(program: str) -> Iterator[tuple[int, Any]]:
    import glide_sync as glide

    with socket.create_server((_HOST, 0)) as free:
        port = free.getsockname()[1]
    command = [program, "--bind", _HOST, "--port", str(port), "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: _is_listening(port), "Valkey to start")
            config = glide.GlideClientConfiguration([glide.NodeAddress(_HOST, port)])
            with closing(glide.GlideClient.create(config)) as client:
                yield port, client
        finally:
            process.kill()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((_HOST, port)) == 0


def _commands(client: Any) -> int:
    """As the server counts them. The next count includes this call."""
    lines = client.custom_command(["INFO", "stats"]).decode().splitlines()
    return int(
        dict(line.split(":", 1) for line in lines if ":" in line)["total_commands_processed"]
    )
