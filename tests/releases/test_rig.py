"""The rig must notice a connector that is wrong."""

import pytest
import torch

from lmcache_ascend.testing.rig import FULL, STATE, WINDOW, Caches, Rig, WrongKV, prompt
from lmcache_ascend.testing.rig.compat import since
from tests.releases.helpers import LONG, needs, warm

pytestmark = pytest.mark.slow

GROUPS = [FULL, WINDOW, STATE] if since("0.18") else [FULL]


@pytest.mark.parametrize("layer", range(len(GROUPS) + 1), ids=lambda n: f"layer{n}")
def test_one_wrong_byte_in_any_kind_of_layer_is_noticed(npu, layer):
    """The layer after the groups' own is the drafter's."""
    with Rig(None, caches=Caches(GROUPS, layers=1), drafts=1) as rig:
        request = rig.add(prompt(100), 20)
        rig.run(until=lambda: request.output)
        rig.workers[0].synchronize()
        name = f"model.layers.{layer}.self_attn.attn"
        tables = rig.scheduler.kv_cache_manager.get_block_ids(request.id)
        block = rig.workers[0].caches.tensors[name][0][tables[layer % len(GROUPS)][0]]
        block.view(-1)[:1].view(torch.uint8)[:1].bitwise_not_()
        with pytest.raises(WrongKV, match=name):
            rig.run()


@needs("0.35", "an OffloadingConnector that runs on the fake NPU")
def test_another_connector_runs_on_it_too(npu):
    offloading = {
        "kv_connector": "OffloadingConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"cpu_bytes_to_use": 2**24},
    }
    with Rig(offloading, tensor_parallel_size=2) as rig:
        assert warm(rig).generate(LONG, 2).restored == 896
        assert rig.hooks.seconds[1, "start_load_kv"] > 0
