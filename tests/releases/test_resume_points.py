"""Next turns and rewritten tails of window and recurrent models, beside the device's own hits."""

import pytest

from lmcache_ascend.testing.rig import FULL, OURS, STATE, WINDOW, Caches, prompt
from lmcache_ascend.testing.rig.compat import since
from tests.releases.helpers import needs, next_turn

pytestmark = [pytest.mark.slow, needs("0.18", "a connector for several groups")]

KINDS = {"window": [FULL, WINDOW]}
if since("0.23"):
    KINDS |= {"state": [FULL, STATE], "window+state": [FULL, WINDOW, STATE]}
CONNECTOR = OURS | {"kv_role": "kv_producer" if since("0.30") else "kv_both"}
each_kind = pytest.mark.parametrize("kind", KINDS)
with_drafts = pytest.mark.parametrize("drafts", [0, 2])
has_state = needs("0.23", "a hit on recurrent state")


@pytest.fixture
def engine(start):
    def engine(kind, num_blocks=128, connector=CONNECTOR, **options):
        caches = Caches(KINDS[kind], num_blocks, layers=1)
        return start(
            connector=connector, caches=caches, disable_hybrid_kv_cache_manager=False, **options
        )

    return engine


def chunk_of(rig):
    return rig.connector.scheduler._setup.chunking.tokens


def saves_last_point(kind, drafts):
    return kind == "window" or not drafts or since("0.35")


def hit(rig, tokens):
    """Saves nothing, so that it does not serve a later request."""
    request = rig.generate(tokens, kv_transfer_params={"lmcache.skip_save": True})
    return len(tokens) - request.computed


def hits(rig, tokens):
    """The device's own hit in whole chunks, and then the store's."""
    rig.settle()
    on_device = hit(rig, tokens) // chunk_of(rig) * chunk_of(rig)
    rig.forget()
    return on_device, hit(rig, tokens)


@each_kind
@with_drafts
@pytest.mark.parametrize("ahead", [False, True], ids=["in step", "async"])
def test_the_next_turn_resumes_at_the_answers_last_boundary(engine, kind, drafts, ahead):
    rig = engine(kind, drafts=drafts, async_scheduling=ahead)
    # The answers end just before a boundary, on it, and just after it. The last token has no KV.
    for seed, length in enumerate([767, 768, 769, 770, 773, 800]):
        turn = rig.generate(prompt(755, seed), length - 755)
        on_device, restored = hits(rig, next_turn(turn))
        if saves_last_point(kind, drafts):
            assert restored >= max(on_device, 768 if length > 768 else 512), length
        else:
            assert restored >= 512, length


@each_kind
@with_drafts
def test_each_turn_of_a_conversation_restores_all_the_earlier_ones(engine, kind, drafts):
    rig, tokens, history = engine(kind, drafts=drafts), prompt(230), 0
    may_lose = 0 if saves_last_point(kind, drafts) else chunk_of(rig)
    for seed in range(1, 4):
        turn = rig.generate(tokens, 60)
        assert history - may_lose <= turn.restored <= history
        rig.forget()
        history = 256 * seed
        tokens = turn.prompt + turn.output + prompt(196, seed)


@each_kind
@with_drafts
def test_a_rewritten_tail_restores_half_of_the_shared_history(engine, kind, drafts):
    # Before 0.30, a state is left only where a step ends anyway.
    options = {} if kind == "window" or since("0.30") else {"max_num_batched_tokens": 512}
    rig = engine(kind, drafts=drafts, **options)
    turn = rig.generate(prompt(2000), 70)
    history = turn.prompt + turn.output
    for tail in 10, 100, 300, 700, 1100, 1500:
        rig.forget()
        shared = history[:-tail]
        assert len(shared) / 2 <= hit(rig, shared + prompt(tail, tail)) <= len(shared), tail


@needs("0.35", "a last state under drafts")
def test_with_stages_and_drafts_no_state_is_saved_after_its_request_has_finished(start):
    rig = start(
        connector=CONNECTOR,
        caches=Caches([FULL, STATE], 128),
        disable_hybrid_kv_cache_manager=False,
        drafts=2,
        async_scheduling=True,
        pipeline_parallel_size=2,
    )
    turn = rig.generate(prompt(755), 15)
    rig.forget()
    assert hit(rig, next_turn(turn)) == 640


@has_state
def test_a_long_answer_costs_few_states_and_the_prompt_two_more_steps(engine, store):
    def steps(rig):
        rig.add(prompt(1000), 420)
        return sum(rig.step() for _ in iter(lambda: bool(rig.requests), False))

    rig, points = engine("state"), []
    rig.hooks.listeners.append(
        lambda call: (
            call.hook == "build_connector_meta"
            and points.extend(o.chunk + 1 for s in call.result.saves for o in s.objects if o.group)
        )
    )
    extra_steps = steps(rig) - steps(engine("state", connector=None))
    rig.settle()
    assert (extra_steps, points) == ((2, [2, 4, 7, 11]) if since("0.30") else (0, [7, 11]))


@each_kind
@with_drafts
def test_a_last_point_whose_blocks_are_reused_at_once_is_never_restored_wrong(engine, kind, drafts):
    rig = engine(kind, num_blocks=12 * len(KINDS[kind]), drafts=drafts)
    turns = [rig.add(prompt(750 + seed, seed), 20 + 3 * seed) for seed in range(6)]
    rig.run()
    for turn in turns:
        rig.forget()
        assert turn.answered and hit(rig, next_turn(turn)) <= 768
