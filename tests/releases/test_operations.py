"""Clearing, expiry, pins and prefetches, through a real scheduler and a store's own process."""

import time

import pytest

from lmcache_ascend.cli import clear
from lmcache_ascend.cli.findings import findings
from lmcache_ascend.testing.rig import Caches, prompt
from tests.files import num_files
from tests.releases.helpers import HIT, LONG, eventually, needs, warm

pytestmark = pytest.mark.slow

LONGER = LONG + prompt(100, seed=5)


def with_disk(store, directory, **more):
    return store.env | {
        "LMCACHE_LOCAL_DISK": str(directory),
        "LMCACHE_MAX_LOCAL_DISK_SIZE": "1",
        **more,
    }


def flood(rig, store):
    """Until the pool has turned over."""
    status = store.status()
    evicted, seed = status.counts.get("evicted_objects", 0), time.time_ns() % 10**9
    while (now := store.status()).counts.get("evicted_objects", 0) <= evicted + 2 * now.objects:
        warm(rig, prompt(4000, seed=(seed := seed + 1)))


def restored(rig, tokens=LONG, **options):
    request = rig.generate(tokens, kv_transfer_params={"lmcache.skip_save": True}, **options)
    rig.forget()
    return request.restored


@pytest.mark.parametrize("options", [["--salt", "alice"], []], ids=["a tenant", "everything"])
def test_a_hit_on_the_device_does_not_bring_cleared_kv_back(
    private_store, start, tmp_path, options
):
    rig = start(environ=with_disk(private_store, tmp_path))
    rig.generate(LONG, cache_salt="alice")
    rig.settle()
    eventually(lambda: num_files(tmp_path) >= 3)
    assert clear.main(options) == 0
    for tokens in LONG, LONG[:769], LONG[:768]:
        rig.generate(tokens, cache_salt="alice")
    rig.forget()
    status = private_store.wait_for(lambda now: now.counts.get("stale_objects"))
    assert status.objects == num_files(tmp_path) == restored(rig, cache_salt="alice") == 0
    assert restored(warm(rig, cache_salt="alice"), cache_salt="alice") == HIT


def test_neither_a_load_nor_the_device_makes_kv_younger(private_store, start, tmp_path):
    rig = start(environ=with_disk(private_store, tmp_path, LMCACHE_ASCEND_MAX_AGE="4s"))
    assert warm(rig).generate(LONG).restored == HIT

    def has_expired_in_use():
        rig.generate(LONG)
        return private_store.status().counts.get("stale_objects")

    eventually(has_expired_in_use)
    rig.forget()
    assert restored(rig) == 0
    eventually(lambda: private_store.status().objects == num_files(tmp_path) == 0)


def hints(message_id, action, **payload):
    from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope

    return KvHintsEnvelope("0.1", message_id, [KvHintAction("1", action, "1.0", payload)])


def params(**values):
    return {"kv_transfer_params": {f"lmcache.{key}": value for key, value in values.items()}}


@pytest.mark.parametrize(
    ("pin", "release"),
    [
        pytest.param(lambda: params(pin=True), lambda: params(unpin=True), id="by its prompt"),
        pytest.param(lambda: params(pin="2h", pin_id="x"), lambda: params(unpin="x"), id="by name"),
        pytest.param(
            lambda: {"kv_hints": hints("first", "cpu.retain", lease_id="x", ttl_s=600)},
            lambda: {"kv_hints": hints("second", "cpu.release", lease_id="x")},
            id="by vLLM's hints",
            marks=needs("0.35", "kv_hints"),
        ),
    ],
)
def test_a_pin_outlasts_a_flood_and_its_engine_until_it_is_released(
    private_store, start, pin, release
):
    environ = private_store.env | {"LMCACHE_MAX_LOCAL_CPU_SIZE": "4MB"}
    first = warm(start(environ=environ), **pin())
    private_store.wait_for(lambda status: status.pins.count == 1)
    first.close()
    start.rigs.remove(first)
    rig = start(environ=environ)
    flood(rig, private_store)
    assert restored(rig) == HIT
    warm(rig, **release())
    assert private_store.status().pins.count == 0
    flood(rig, private_store)
    assert restored(rig) == 0


@needs("0.35", "kv_hints")
def test_a_release_takes_back_the_pin_of_a_request_that_still_runs(private_store, start):
    rig = start(environ=private_store.env)
    for name in "kept", "released":
        rig.add(prompt(1000, seed=len(name)), 30, kv_hints=hints(name, "cpu.retain", lease_id=name))
    rig.step()
    warm(rig, prompt(6), kv_hints=hints("third", "cpu.release", lease_id="released"))
    assert private_store.wait_for(lambda status: status.pins.count).pins.count == 1


@pytest.mark.parametrize("is_carried", [False, True], ids=["its own prompt", "another prompt"])
def test_a_prefetch_brings_the_next_turn_into_memory(private_store, start, tmp_path, is_carried):
    rig = start(environ=with_disk(private_store, tmp_path, LMCACHE_MAX_LOCAL_CPU_SIZE="4MB"))
    flood(warm(rig), private_store)
    assert "fetched_objects" not in private_store.wait_until_idle().counts
    request = rig.add(
        prompt(6) if is_carried else LONG, **params(prefetch=LONG if is_carried else True)
    )
    rig.step()
    rig.abort(request)
    rig.forget()
    private_store.wait_for(lambda status: status.counts.get("fetched_objects") == 3)
    assert restored(rig, LONGER) == HIT
    assert private_store.status().counts["fetched_objects"] == 3


def test_unknown_keys_and_bad_values_are_logged_once_and_their_requests_answered(start, log):
    rig = start()
    del log[:]
    for bad in {"pinn": 1}, {"pin": "soon"}, {"pin": 1, "pin_id": [1]}, {"prefetch": ["x"]}:
        for _ in range(5):
            rig.generate(LONG, **params(**bad))
    assert len(log) == 1 and "lmcache.pinn" in log[0]


def test_prompts_that_hit_only_after_their_own_preemption_are_no_hits(private_store, start):
    rig = start(caches=Caches(num_blocks=10), environ=private_store.env)
    requests = [rig.add(prompt(380, seed), 270) for seed in range(3)]
    rig.settle()
    assert sum(request.restored for request in requests), "no preempted request was restored"
    status = private_store.wait_for(
        lambda now: rig.generate(prompt(2)) and any(t.resumed_tokens for t in now.models.values())
    )
    assert not any(status.hit_tokens.values())


def test_a_smaller_chunk_is_advised_only_where_it_would_have_hit(private_store, start):
    def is_advised(asked_tokens):
        now = private_store.wait_for(
            lambda now: rig.generate(prompt(2)) and now.asked_tokens >= asked_tokens
        )
        return any("LMCACHE_CHUNK_SIZE" in line for line in findings(now))

    rig = start(environ=private_store.env)
    for seed in range(4):
        warm(rig, prompt(512, seed=1) + prompt(200, seed=10 + seed))
    assert not is_advised(4 * 712)
    warm(warm(rig))
    assert is_advised(4 * 712 + 2000)
