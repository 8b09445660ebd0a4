"""What a decode engine looks up and saves, with a transfer connector and without one."""

import pytest

from lmcache_ascend.testing.rig import OURS, multi, prompt
from tests.releases.helpers import HIT, LONG, eventually, needs, next_turn, offers, warm
from tests.releases.neighbour import Neighbour

pytestmark = pytest.mark.slow

SENT = {"do_remote_prefill": True}
CONSUMER = OURS | {"kv_role": "kv_consumer"}
TRANSFER = {
    "kv_connector": "Neighbour",
    "kv_connector_module_path": Neighbour.__module__,
    "kv_role": "kv_consumer",
}
BESIDE = multi(CONSUMER, TRANSFER, kv_role="kv_consumer")
FOR_EVER = {"LMCACHE_ASCEND_TIER_TIMEOUT": "1000"}  # a request that waits fails its test


def lookups(store):
    store.wait_until_idle()
    return store.status().counts.get("lookups", 0)


def test_a_transferred_request_is_left_to_its_connector_though_ours_is_first_and_has_it(
    start, store
):
    rig = warm(start(connector=BESIDE, environ=FOR_EVER))
    before = lookups(store)
    assert rig.generate(LONG, 3, kv_transfer_params=SENT).restored == 896
    rig.forget()
    assert lookups(store) == before
    assert rig.generate(LONG, 3).restored == HIT


def test_a_transferred_request_does_not_wait_for_a_stopped_store(start, store):
    rig = warm(start(connector=BESIDE, environ=FOR_EVER))
    calls = rig.hooks.record()
    with store.stopped():
        assert rig.generate(LONG, 3, kv_transfer_params=SENT).restored == 896
    assert offers(calls) == [(896, False)]


@needs("0.18", "safe asynchronous loads")
def test_a_transferred_request_saves_and_pins_its_prompt_and_answer(start, store):
    connector = multi(TRANSFER | {"kv_connector": "Transfer"}, CONSUMER, kv_role="kv_consumer")
    rig = start(connector=connector, environ=FOR_EVER)
    warm(rig, kv_transfer_params={"lmcache.skip_save": True})
    pin = {"lmcache.pin": 600, "lmcache.pin_id": "turn"}
    turn = rig.generate(LONG, 30, kv_transfer_params=SENT | pin)
    assert turn.restored == 896
    rig.forget()
    eventually(lambda: store.status().pins.used_bytes)
    unpin = {"lmcache.unpin": "turn"}
    assert start().generate(next_turn(turn), kv_transfer_params=unpin).restored == 1024
    eventually(lambda: not store.status().pins.count)


@needs("0.11", "passing over a request")
@pytest.mark.parametrize("params", [None, SENT], ids=["plain", "marked by a proxy"])
def test_with_no_transfer_connector_it_waits_for_the_prefill_engine(start, params):
    prefill, decode = start(), start(connector=CONSUMER, environ=FOR_EVER)
    request = decode.add(LONG, 3, kv_transfer_params=params)
    for _ in range(5):
        assert not decode.step()
    warm(prefill)
    decode.run()
    assert request.answered and request.restored == HIT


def test_ascend_stores_switches_make_the_answer_hit_in_the_next_turn(start):
    prefill = start()
    for seed, (switch, hit) in enumerate(
        [("load_async", 512), ("consumer_is_to_put", 768), ("save_decode_cache", 768)]
    ):
        connector = CONSUMER | {"kv_connector_extra_config": {switch: True}}
        decode = start(connector=connector, environ={"LMCACHE_ASCEND_CONSUMER_SAVES": ""})
        warm(prefill, prompt(760, seed))
        turn = decode.generate(prompt(760, seed), 12)
        assert turn.restored == 512
        decode.settle()
        assert prefill.generate(next_turn(turn)).restored == hit
