"""DeepSeek-V4 on the real scheduler, with the caches that the release allocates for it."""

import pytest

from lmcache_ascend.core.groups import Group, Retention
from lmcache_ascend.testing.store import wait_until
from tests.layouts import blueprints
from tests.layouts.families import COMPRESSED, COMPRESSED_FLASH, Family, since

pytestmark = pytest.mark.slow
__test__ = since("0.22")

LAUNCH = {
    "block_size": 2,
    "enable_prefix_caching": False,
    "async_scheduling": True,
    "max_model_len": 9216,
    "max_num_batched_tokens": 1024,
}
WINDOW = Group(32, Retention.WINDOW, 128)
STATES = [Group(2, Retention.WINDOW, 8), Group(8, Retention.WINDOW, 128)]
GROUPS = [Group(128), Group(4096), WINDOW, WINDOW, *STATES]


def draw(in_child, config, **arguments):
    arguments |= LAUNCH | {"num_gpu_blocks_override": 1800}
    return in_child(blueprints.draw, Family(config), arguments)


@pytest.fixture(scope="module")
def four_layers(in_child):
    return draw(in_child, COMPRESSED)


@pytest.fixture
def serve(start):
    from lmcache_ascend.testing.rig import OURS, multi
    from tests.layouts import bystander

    def serve(caches, **options):
        model = {key: value for key, value in COMPRESSED.items() if key != "architectures"}
        connector = multi(bystander.CONFIG, OURS)
        return start(connector, caches=caches, **LAUNCH | {"model": model} | options)

    return serve


def prompt(seed=0):
    from lmcache_ascend.testing import rig

    return rig.prompt(9000, seed)


def test_a_repeat_restores_8192_tokens_on_every_rank_from_one_copy(serve, four_layers, store, log):
    rig = serve(four_layers.for_rig(GROUPS), tensor_parallel_size=2)
    assert any("shortest possible hit is 4096 tokens" in line for line in log)
    rig.generate(prompt())
    rig.forget()
    # Two chunks of six groups.
    store.wait_for(lambda status: status.objects == 12)
    repeat = rig.generate(prompt(), max_tokens=3)
    assert (repeat.restored, repeat.computed) == (8192, 9000 - 8192 + 2)


def test_all_43_layers_take_as_few_objects(serve, in_child, store):
    rig = serve(draw(in_child, COMPRESSED_FLASH).for_rig(GROUPS), check_kv=False)
    rig.generate(prompt())
    rig.forget()
    assert rig.generate(prompt()).restored == 8192
    status = store.status()
    assert status.objects == 12
    for_each_token = 21 * (32_768 + 4096 + 64) / 128 + 20 * 32_768 / 4096
    for_a_resume_point = 43 * 128 * 1024 + 21 * 8 * (8192 + 2048) + 20 * 128 * 4096
    stored = sum(status.tiers[0].model_bytes.values())
    assert stored == pytest.approx(8192 * for_each_token + 2 * for_a_resume_point, rel=0.01)


def test_the_mtp_layers_window_is_restored_too(serve, in_child):
    from lmcache_ascend.testing.rig import DEEPSEEK

    drafter = {"method": "mtp", "num_speculative_tokens": 1}
    blueprint = draw(in_child, COMPRESSED, speculative_config=drafter)
    drafts = {name for name in blueprint.views if "mtp" in name or "layers.4." in name}
    assert drafts
    windows = [WINDOW] * (len(blueprint.config.kv_cache_groups) - 4)
    caches = blueprint.for_rig([*GROUPS[:2], *windows, *STATES], drafts.__contains__)
    rig = serve(caches, drafts=1, model=DEEPSEEK)  # vLLM would look up the real MTP class
    rig.generate(prompt())
    rig.forget()
    assert rig.generate(prompt(), max_tokens=4).restored == 8192


def test_losing_the_store_at_any_moment_is_at_worst_a_recompute(serve, four_layers, store):
    """Each engine stops at its own moment and starts the next, so that one kill serves them all."""
    from lmcache_ascend.testing.rig import ours_in

    def loads(call):
        return any(getattr(part, "loads", None) for part in call.result.metadata)

    def saves(call):
        return any(getattr(part, "saves", None) for part in call.result.metadata)

    def after(earlier, hook):
        seen = []
        return lambda call: (seen.append(earlier(call)), call.hook == hook and any(seen))[1]

    def planned(what):
        return lambda call: call.hook == "build_connector_meta" and what(call)

    def offered(call):
        return call.hook == "get_num_new_matched_tokens" and call.result[0]

    moments = {
        "a save is planned": (1, planned(saves)),
        "a save is under way": (2, after(planned(saves), "wait_for_save")),
        "a hit is offered": (0, offered),
        "blocks are allocated": (0, after(offered, "update_state_after_alloc")),
        "the load is planned": (0, planned(loads)),
        "the load is under way": (0, after(planned(loads), "bind_connector_metadata")),
        "the load is reported": (0, after(planned(loads), "update_connector_output")),
    }
    rigs = [serve(four_layers.for_rig(GROUPS)) for _ in moments]
    late = serve(four_layers.for_rig(GROUPS))
    late.generate(prompt())
    late.forget()
    store.wait_for(lambda status: status.objects == 12)
    waiting, requests = list(zip(rigs, moments, strict=True)), {}

    def run_next():
        if not waiting:
            store.kill()
            requests["before the lookup"] = late.generate(prompt())
            return
        rig, name = waiting.pop(0)
        seed, has_come = moments[name]

        def listen(call):
            if name not in requests and has_come(call):
                requests[name] = None
                run_next()

        rig.hooks.listeners.append(listen)
        request = rig.generate(prompt(seed), max_tokens=2)
        assert name in requests, f"no such moment: {name}"
        requests[name] = request

    run_next()
    assert {name: request.restored for name, request in requests.items()} == {
        name: 0 if seed else 8192 for name, (seed, _) in moments.items()
    } | {"before the lookup": 0}
    for rig in (*rigs, late):
        rig.forget()
        assert [connector.guard.problem for connector in ours_in(rig.connector)] == [None]

    def hits_again():
        late.forget()
        return late.generate(prompt()).restored == 8192

    wait_until(hits_again, "a hit from the next store")
