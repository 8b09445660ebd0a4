"""A prompt that always hits on the device stays in the pool, though the store never serves it."""

from contextlib import closing

import pytest

from lmcache_ascend.testing.rig import DENSE, FULL, STATE, WINDOW, Caches, prompt
from lmcache_ascend.testing.store import PrivateStore
from tests.releases.helpers import needs

pytestmark = pytest.mark.slow

HOT, HOT_HIT = prompt(1100), 1024


@pytest.fixture(scope="module")
def small_store():
    with closing(PrivateStore(pool_gib=1 / 128)) as running:
        yield running


@needs("0.18", "a connector for several groups")
@pytest.mark.parametrize(
    "tail",
    [WINDOW, pytest.param(STATE, marks=needs("0.23", "a hit on recurrent state"))],
    ids=["window", "state"],
)
def test_a_prompt_that_is_hot_on_the_device_keeps_its_resume_point(small_store, start, tail):
    rig = start(
        model=DENSE | {"head_dim": 64},
        caches=Caches([FULL, tail], num_blocks=80),
        environ=small_store.env,
        disable_hybrid_kv_cache_manager=False,
    )
    rig.generate(HOT)
    rig.forget()
    assert rig.generate(HOT).restored == HOT_HIT
    for seed in range(1, 13):
        rig.generate(prompt(1030, seed))
        again = rig.generate(HOT)
        assert again.computed < 256 and not again.restored
    rig.forget()
    assert rig.generate(HOT).restored == HOT_HIT
    assert rig.generate(prompt(1030, 1)).restored == 0
