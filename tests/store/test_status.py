"""Each way of getting no hits can be read off `status`."""

import json

import msgspec
import pytest

from lmcache_ascend.cli.findings import advice, findings
from lmcache_ascend.cli.status import as_record, describe
from lmcache_ascend.protocol.messages import Curve, CurvePoint, Report, SwitchOff
from tests.store.peers import dense, prompt

A, B = prompt("a", 8), prompt("b", 8)
FACTORS = 0.5, 1, 2, 4, 8


def first_finding(store):
    return next(findings(store.settle()))


def test_prompts_under_a_chunk(local):
    store = local()
    store.rank().send(Report(100, {}, {"too_short": 100}))
    assert first_finding(store).startswith("100% of tokens were in prompts shorter than a chunk")


def test_a_pool_too_small(local):
    store = local(8)
    rank = store.rank()
    for keys in [A, B] * 3:
        rank.hit(keys)
        rank.save(keys)
    assert "raise LMCACHE_MAX_LOCAL_CPU_SIZE" in first_finding(store)


def test_an_unwritable_disk(local, tmp_path):
    (tmp_path / "file").touch()
    store = local(local_disk=str(tmp_path / "file"), max_local_disk_size=1.0)
    store.rank()
    assert first_finding(store).startswith(
        f"The disk tier is out of use for writes, but still read: {tmp_path}/file"
    )


def test_layouts_that_differ(local):
    store = local()
    store.rank().save(A)
    store.rank(dense("other"), engine="other").hit(A)
    assert "cache layout differs" in first_finding(store)
    assert {"    layout dense", "    layout other"} <= set(describe(store.settle()))


def test_an_unsupported_cache(local):
    store = local()
    store.connect().send(SwitchOff("its cache is in the NZ format"))
    assert first_finding(store) == "Engine engine does not cache: its cache is in the NZ format"


def test_an_engine_that_does_not_cache_is_named_by_its_model_and_process(local):
    store = local()
    store.connect(model="qwen", pid=4242).send(SwitchOff("why"))
    assert first_finding(store) == "Engine qwen (process 4242) does not cache: why"


def test_saves_that_are_refused_for_their_age(local):
    store = local(max_age=60)
    rank = store.rank()
    rank.computed_at = store.time_ns()
    store.advance(61)
    rank.save(A)
    assert first_finding(store).startswith("8 objects were not saved from an NPU's own cache")


def test_use_and_hit_rate_are_shown_as_text_and_as_json(local):
    store = local(512)
    rank = store.rank(dense(size=1 << 17), model="qwen\x1b[2J")
    rank.save(A)
    for _ in range(2):
        rank.send(Report(1000, {"memory": 750}, {"never_seen": 240, "something_new": 10}))
    text = "\n".join(describe(store.settle()))
    assert "1.0 MiB of 2.0 MiB" in text and "qwen?[2J: 1.0 MiB held" in text
    assert "Hit rate: 75.0% of 2,000 tokens" in text
    record = json.loads(json.dumps(as_record(store.settle())))
    assert (record["hit_rate"], len(record["findings"])) == (0.75, 1)


def with_curves(local, *rates, tiers=("memory",)):
    """A status after many evictions, whose curves have these rates at 0.5, 1, 2, 4 and 8 times."""
    store = local()
    store.rank().send(Report(100, {}, {"evicted": 100}))
    status = store.settle()
    curves = [
        Curve(medium, [CurvePoint(f, int(f * 2**30), r) for f, r in zip(FACTORS, of, strict=True)])
        for medium, of in zip(tiers, rates, strict=True)
    ]
    tiers = [msgspec.structs.replace(status.tiers[0], name=name) for name in tiers]
    return msgspec.structs.replace(status, curves=curves, tiers=tiers)


@pytest.mark.parametrize(
    ("rates", "words"),
    [
        ((0.1, 0.3, 0.39, 0.4, 0.4), "2 times its size, 2.00 GiB, would have hit 39.0% and not 30"),
        ((0.0, 0.1, 0.2, 0.39, 0.4), "4 times its size"),
        ((0.3, 0.4, 0.4, 0.4, 0.405), "More memory would gain under a point."),
        ((0.4, 0.4, 0.4, 0.4, 0.4), "and half would lose under a point"),
    ],
)
def test_the_advice_follows_from_the_curve(local, rates, words):
    (line,) = advice(with_curves(local, rates))
    assert words in line


def test_a_disk_is_advised_only_to_those_who_have_none(local):
    rising, flat = (0.0, 0.1, 0.2, 0.3, 0.4), (0.1,) * 5
    assert "add a disk" in "\n".join(describe(with_curves(local, rising)))
    text = "\n".join(describe(with_curves(local, flat, rising, tiers=("memory", "disk"))))
    assert "add a disk" not in text and "LMCACHE_MAX_LOCAL_DISK_SIZE" in text


def test_the_last_minutes_and_the_lifetime_are_kept_apart_by_model(local):
    store = local()
    qwen, deepseek = (store.rank(engine=name, model=name) for name in ("qwen", "deepseek"))
    qwen.send(Report(100, {"memory": 100}, {}))
    store.advance(301)
    deepseek.send(Report(100, {}, {"never_seen": 100}))
    status = store.settle()
    assert ([*status.models], [*status.recent]) == (["qwen", "deepseek"], ["deepseek"])
    assert (status.asked_tokens, status.hit_tokens) == (200, {"memory": 100})


def test_the_age_at_which_objects_are_evicted(local):
    store = local(16)
    rank = store.rank()
    for index in range(10):
        rank.save(prompt(index, 8))
        store.advance(150)
    assert "    evicts objects 5 min after their last use" in describe(store.settle())
