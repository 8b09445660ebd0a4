"""What routers are told of the host's memory and its lower tiers."""

from collections import Counter

import msgspec
import pytest

from lmcache_ascend.cli import clear
from lmcache_ascend.core.groups import Group, Retention
from lmcache_ascend.integration.vllm import events
from lmcache_ascend.protocol.messages import Changed
from lmcache_ascend.testing.rig import FULL, OURS, STATE, Caches, Image, multi, ours_in, prompt
from lmcache_ascend.testing.rig.compat import since
from tests.integration.vllm.identity import checkpoints
from tests.releases.helpers import HIT, LONG, eventually, needs, warm
from tests.releases.router import Router, publishing

pytestmark = [pytest.mark.slow, needs("0.11", "a connector's events")]
newest_only = pytest.mark.skipif(not since("0.35"), reason="no release differs in this")


@pytest.fixture
def routed(start, store):
    def start_routed(on=store, environ=(), **options):
        return Router(start(environ=on.env | dict(environ), **publishing(), **options), on)

    return start_routed


def with_disk(directory):
    return {
        "LMCACHE_LOCAL_DISK": str(directory),
        "LMCACHE_MAX_LOCAL_DISK_SIZE": "1",
        "LMCACHE_ASCEND_TIER_TIMEOUT": "20",
    }


def scheduler_of(rig):
    return ours_in(rig.connector)[0].scheduler


def assert_described_as_by_the_device(router, count):
    host, device = router.catch_up().blocks["CPU"], router.blocks["GPU"]
    assert len(host) == count and host == {name: device.get(name) for name in host}


def test_a_block_is_described_as_the_device_describes_it(routed, tmp_path):
    from vllm.lora.request import LoRARequest

    router, lora = routed(), LoRARequest("sql", 1, str(checkpoints.write_adapter(tmp_path)))
    images = [Image("left", 100, 200), Image("right", 500, 30)]
    inputs = [{}, {"cache_salt": "a"}, {"images": images}]
    if since("0.18"):  # before it, vLLM's own event for an adapter stops the engine
        inputs.append({"lora": lora, "cache_salt": "a"})
    for options in inputs:
        router.rig.generate(LONG, 30, **options)  # the answer completes a fourth chunk
    assert_described_as_by_the_device(router, 8 * len(inputs))


def test_so_it_is_with_a_drafter(routed):
    router = routed(drafts=1)
    router.rig.generate(LONG, images=[Image("in the lookahead", 256, 30)])
    assert_described_as_by_the_device(router, 6)


@needs("0.22", "events that name their group")
@pytest.mark.parametrize(
    ("groups", "blocks_in_a_point"),
    [
        ([Group(256), Group(32, Retention.WINDOW, window=64)], 2),
        pytest.param([FULL, STATE], 1, marks=needs("0.23", "an external hit for recurrent state")),
    ],
    ids=["window", "state"],
)
def test_each_group_has_its_own_blocks(routed, groups, blocks_in_a_point):
    first, second = (routed(caches=Caches(groups, num_blocks=256)) for _ in range(2))
    warm(first.rig)
    restored = second.rig.generate(LONG).restored
    host, device = second.catch_up().blocks["CPU"], second.blocks["GPU"]
    assert restored >= HIT
    assert sum(group == 0 for group, _ in host) == restored // groups[0].span
    assert sum(group == 1 for group, _ in host) == blocks_in_a_point
    assert host.items() <= first.catch_up().blocks["CPU"].items()
    # The device's event has tokens and a parent for window blocks that it does not hash.
    apart = dict.fromkeys(("token_ids", "parent_block_hash"))
    assert all(block | apart == device[name] | apart for name, block in host.items())


def test_a_second_engine_announces_what_another_has_saved_and_what_it_has_lost(routed, store):
    first = routed()
    second = routed(connector=multi(OURS), environ={"LMCACHE_FORCE_SKIP_SAVE": "true"})
    later = prompt(1000, seed=1)
    warm(first.rig)
    assert [second.rig.generate(tokens).restored for tokens in (LONG, later)] == [HIT, 0]
    assert (second.held(LONG), second.held(later)) == ((HIT, 0), (0, 0))
    warm(first.rig, later)
    assert second.held(later) == (HIT, 0)
    store.clear()
    assert not (first.catch_up().blocks["CPU"] or second.catch_up().blocks["CPU"])


def test_a_reset_of_the_device_is_followed_by_all_that_the_host_has_heads_first(
    routed, monkeypatch
):
    router, prompts = routed(), [prompt(1000, seed) for seed in range(3)]
    for tokens in prompts:
        router.rig.generate(tokens)
    before = dict(router.catch_up().blocks["CPU"])
    monkeypatch.setattr(events, "STEP_BYTES", 3000)
    router.batches.clear()
    router.rig.forget()
    eventually(lambda: router.catch_up().blocks["CPU"] == before)
    cleared, *stored = (event for batch in router.batches for event in batch)
    assert type(cleared).__name__ == "AllBlocksCleared" and len(router.batches) >= 3
    heads = [tokens[start : start + 256] for start in (0, 256, 512) for tokens in prompts]
    assert [event.token_ids for event in stored] == heads


@needs("0.18", "a reset of the connector")
def test_new_weights_and_caching_going_off_withdraw_everything(routed):
    router = routed()
    for end in router.rig.connector.reset_cache, lambda: router.rig.connector.guard.switch_off("x"):
        warm(router.rig)
        assert router.held(LONG) == (HIT, 0)
        end()
        assert not scheduler_of(router.rig).wants_step  # or a pause could not complete
        assert not router.catch_up().blocks["CPU"]


@newest_only
def test_a_disk_is_storage_through_a_new_store_and_until_a_purge(private_store, routed, tmp_path):
    router = routed(private_store, with_disk(tmp_path), tensor_parallel_size=2)
    other = prompt(1000, seed=1)
    router.rig.generate(LONG, cache_salt="alice")
    router.rig.generate(other)
    assert len(router.catch_up().blocks["STORAGE"]) == 12
    assert router.blocks["STORAGE"] == router.blocks["CPU"]
    private_store.kill()
    eventually(lambda: router.held(other) == (0, HIT) and len(router.blocks["STORAGE"]) == 12)
    assert clear.main(["--salt", "alice"]) == 0
    assert router.held(other) == (0, HIT) and len(router.blocks["STORAGE"]) == 6
    router.rig.forget()
    assert router.rig.generate(other).restored == HIT
    assert router.held(other) == (HIT, HIT)


@needs("0.30", "steps for a connector's sake")
def test_an_idle_engine_announces_its_last_saves_and_no_staged_chunk(
    private_store, routed, tmp_path, monkeypatch
):
    monkeypatch.setattr(events, "_LINGER_SECONDS", 1000)  # so only the news can end the wait
    router = routed(private_store, with_disk(tmp_path) | {"LMCACHE_LOCAL_CPU": "false"})
    router.rig.generate(LONG)
    assert router.tokens("STORAGE", LONG) == HIT
    router.rig.forget()
    assert router.rig.generate(LONG).restored == HIT
    media = [getattr(event, "medium", None) for batch in router.batches for event in batch]
    assert "CPU" not in media and media.count("STORAGE") == 2 * 3  # before the reset, and after


@newest_only
def test_the_least_recently_requested_chunks_are_withdrawn_beyond_the_bound(routed, monkeypatch):
    monkeypatch.setattr(events, "MAX_BYTES", 20_000)
    router, prompts = routed(), [prompt(1000, seed) for seed in range(1, 9)]
    for tokens in prompts:
        router.rig.generate(LONG)
        router.rig.generate(tokens)
    assert [router.held(tokens)[0] for tokens in (LONG, prompts[-1], prompts[0])] == [HIT, HIT, 0]
    assert len(router.blocks["CPU"]) <= 2 * 20_000 // 1500


@newest_only
def test_news_that_the_store_has_dropped_is_asked_for_again(routed, store):
    router = routed()
    warm(router.rig)
    assert router.held(LONG) == (HIT, 0)
    store.clear()
    links = scheduler_of(router.rig).links
    eventually(lambda: any(isinstance(message, Changed) for _, message in links.receive()))
    assert router.held(LONG) == (HIT, 0)
    router.rig.generate(prompt(300, seed=1))
    assert router.held(LONG) == (0, 0)


@newest_only
def test_a_store_of_an_earlier_release_still_gives_events_for_memory(routed, store):
    router = routed()
    link = scheduler_of(router.rig).links.all[0]
    link.welcome = msgspec.structs.replace(link.welcome, takes_watches=False)
    router.rig.generate(LONG)
    assert router.held(LONG) == (HIT, 0)
    store.clear()
    assert router.held(LONG) == (0, 0)


@newest_only
def test_our_events_can_be_switched_off_alone(routed):
    router = routed(environ={"LMCACHE_ASCEND_KV_EVENTS": "false"})
    assert warm(router.rig).generate(LONG).restored == HIT
    assert list(router.catch_up().blocks) == ["GPU"] and scheduler_of(router.rig).events is None


@newest_only
def test_a_block_that_two_chunks_share_stays_until_both_have_gone(routed, monkeypatch):
    router = routed()
    first, second = (prompt(128) + prompt(700, seed) for seed in (1, 2))
    router.rig.generate(first)
    one_prompt = scheduler_of(router.rig).events._bytes
    monkeypatch.setattr(events, "MAX_BYTES", 2.1 * one_prompt)
    router.rig.generate(second)
    assert router.held(first) == router.held(second) == (HIT, 0)
    router.rig.generate(prompt(828, seed=3))
    assert (router.held(first), router.held(second)) == ((128, 0), (HIT, 0))
    router.store.clear()
    assert not router.catch_up().blocks["CPU"]
    # Some routers count a block's events, and others keep a set. Both are right with one of each.
    told = Counter(
        (type(event), name)
        for batch in router.batches
        for event in batch
        if event.medium == "CPU"
        for name in event.block_hashes
    )
    assert set(told.values()) == {1}


@newest_only
@pytest.mark.parametrize(
    "options",
    [
        {"enable_prefix_caching": False},
        {"environ": {"LMCACHE_ASCEND_REUSE_ACROSS_TP": "true"}, "tensor_parallel_size": 2},
    ],
    ids=["no device cache", "by head"],
)
def test_other_launch_lines_announce_what_is_restored(routed, options):
    router = routed(**options)
    assert warm(router.rig).generate(LONG).restored == HIT
    assert router.held(LONG) == (HIT, 0)
