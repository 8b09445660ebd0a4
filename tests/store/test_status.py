"""Each way of getting no hits can be read off `status`."""

import json

from lmcache_ascend.cli.status import as_record, describe, findings
from lmcache_ascend.protocol.messages import Report, SwitchOff
from tests.store.peers import dense, prompt

A, B = prompt("a", 8), prompt("b", 8)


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
