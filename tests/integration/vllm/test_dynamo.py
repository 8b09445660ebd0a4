"""Dynamo's own index, fed by two engines of one host, against what they really restore."""

import contextlib
import operator
import os
import random
import sys
from collections import Counter
from pathlib import Path

import pytest
import requests

from lmcache_ascend.cli import clear
from lmcache_ascend.testing.process import LoggedProcess
from lmcache_ascend.testing.remotes import HOST, free_ports, passes_in_own_network, skip_outside_ci
from lmcache_ascend.testing.store import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.fake_npu]

INSTALLED = Path(sys.prefix, "servers/dynamo")
CHUNK, BLOCK, CHUNK_GIB = 256, 128, 256 * 1024 / 2**30
SALT_PREFIX = "dynamo-cache-salt:"  # its front end puts this before a client's salt
TURNS = 120


class Indexer:
    def __init__(self, log):
        (port,) = free_ports(1)
        command = [sys.executable, "-m", "dynamo.indexer", "--port", str(port)]
        self._process = LoggedProcess(command, log, os.environ | {"PYTHONPATH": str(INSTALLED)})
        self._url, self._session = f"http://{HOST}:{port}", requests.Session()
        self._session.trust_env = False
        wait_until(self._is_up, "the indexer")

    def post(self, path, **body):
        response = self._session.post(f"{self._url}/{path}", json={"model_name": "model", **body})
        assert response.ok, response.text
        return response.json()

    def query(self, instance, tokens, salt):
        """The prompt's tokens on the device, with host memory, and with storage too."""
        found = self.post("query", token_ids=tokens, cache_salt=salt)["instances"]
        return tuple(found.get(str(instance), {}).get(tier, 0) for tier in ("gpu", "cpu", "disk"))

    def close(self):
        self._process.end(grace_s=0)

    def _is_up(self):
        with contextlib.suppress(requests.ConnectionError):
            return self._session.get(f"{self._url}/health").ok


class Engine:
    def __init__(self, instance, indexer, store, environ):
        from lmcache_ascend.testing.rig import DENSE, Caches, Rig, prompt
        from tests.releases.router import Router, publishing

        (port,) = free_ports(1)
        self.instance, self.indexer, self.seen = instance, indexer, set()
        self.rig = Rig(
            model=DENSE | {"head_dim": 64},
            caches=Caches(num_blocks=32),
            environ=environ,
            **publishing(f"tcp://*:{port}"),
        )
        self.router = Router(self.rig, store)
        endpoint = f"tcp://{HOST}:{port}"
        indexer.post("register", instance_id=instance, endpoint=endpoint, block_size=BLOCK)
        seeds = iter(range(1000, 10**6))

        def is_subscribed():
            self.rig.generate(tokens := prompt(BLOCK + 1, next(seeds)))
            return indexer.query(instance, tokens, None)[0]

        wait_until(is_subscribed, "the indexer to subscribe")

    def predict(self, tokens, salt):
        """What the engine has published of the prompt, and Dynamo's answer once it has caught up.

        Dynamo forgets a block's salt when any medium removes the block, and then loses children
        that are stored later. So for a salted prompt it may answer less.
        """
        self.router.catch_up()
        published = [0]
        for medium in "GPU", "CPU", "STORAGE":
            end = self.router.tokens(medium, tokens, salt and SALT_PREFIX + salt, published[-1])
            published.append(end)

        def answer():
            found = self.indexer.query(self.instance, tokens, salt)
            return all(map(operator.le if salt else operator.eq, found, published[1:])) and found

        return in_chunks(*published[1:]), in_chunks(*wait_until(answer, f"{published[1:]}", 30))

    def serve(self, tokens, salt, store):
        """What the engine really had, in the same terms."""
        before = store.status().counts.get("fetched_objects", 0)
        request = self.rig.generate(tokens, cache_salt=salt and SALT_PREFIX + salt)
        self.rig.settle()
        fetched = store.wait_until_idle().counts.get("fetched_objects", 0) - before
        cached = len(tokens) - request.computed
        on_device = cached - request.restored
        return on_device, max(on_device, cached - fetched * CHUNK), cached

    def close(self):
        self.indexer.post("unregister", instance_id=self.instance)
        self.rig.close()


def test_its_answers_match_what_is_restored(request, private_store, tmp_path):
    if not INSTALLED.exists():
        skip_outside_ci("Dynamo is not installed: run scripts/install-test-servers.sh")
    if passes_in_own_network(request):  # the indexer listens on every interface
        return
    from lmcache_ascend.testing.rig import prompt

    environ = private_store.env | {
        "LMCACHE_MAX_LOCAL_CPU_SIZE": str(20 * CHUNK_GIB),
        "LMCACHE_LOCAL_DISK": str(tmp_path / "disk"),
        "LMCACHE_MAX_LOCAL_DISK_SIZE": str(40 * CHUNK_GIB),
        "LMCACHE_ASCEND_STRICT": "1",
        "LMCACHE_ASCEND_LOOKUP_TIMEOUT": "20",  # a busy machine must not turn hits into misses
        "LMCACHE_ASCEND_TIER_TIMEOUT": "20",
    }
    draw, outcomes = random.Random(0), Counter()
    # A system prompt ends inside a chunk, and each prompt comes with a salt and without.
    chats = [prompt(CHUNK + BLOCK, seed % 2) + prompt(4 * CHUNK, 10 + seed) for seed in range(8)]
    with contextlib.ExitStack() as stack:
        indexer = stack.enter_context(contextlib.closing(Indexer(tmp_path / "indexer.log")))
        engines = [Engine(instance, indexer, private_store, environ) for instance in (1, 2)]
        stack.callback(lambda: [engine.close() for engine in engines])
        for turn in range(TURNS):
            if turn == 40:
                engines.pop().close()
                engines.append(Engine(2, indexer, private_store, environ))
            elif turn == 80:
                private_store.kill()
                wait_until(lambda: has_both(private_store, engines), "both engines to come back")
            elif turn == 100:
                assert clear.main(["--salt", SALT_PREFIX + "alice"]) == 0
            elif turn % 30 == 15:
                draw.choice(engines).rig.forget()
            engine, salt = draw.choice(engines), draw.choice([None, "alice"])
            tokens = draw.choice(chats)[: draw.randint(3, 4) * CHUNK + BLOCK + 9]
            published, answer = engine.predict(tokens, salt)
            real = engine.serve(tokens, salt, private_store)
            assert all(map(operator.le, answer, real)), turn
            if (salt, *tokens) in engine.seen:  # else the engine cannot know all of its hashes
                assert published == real and (salt or answer == real), turn
                outcomes.update(
                    device=answer[0] > 0,
                    memory=answer[1] > answer[0],
                    disk=answer[2] > answer[1],
                    evicted=real[2] < 3 * CHUNK,
                    salted=bool(salt) and answer[2] > answer[0],
                )
            engine.seen.update((salt, *tokens[: n * CHUNK + BLOCK + 9]) for n in (3, 4))
    assert min(outcomes.values()) >= 3, outcomes


def has_both(store, engines):
    for engine in engines:
        engine.router.catch_up()
    return sum(bool(each.ranks) for each in store.status().engines) == len(engines)


def in_chunks(on_device, *more):
    """A router counts blocks, but a chunk that a prompt shares only in part is not loaded."""
    return on_device, *(max(on_device, end - end % CHUNK) for end in more)
