"""The rig must notice a connector that is wrong, and do what upstream does by default."""

import ast
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import vllm_ascend
from vllm.config import get_current_vllm_config
from vllm.distributed import kv_transfer, parallel_state
from vllm_ascend.utils import vllm_version_is

from lmcache_ascend.integration.vllm import layout
from lmcache_ascend.testing.rig import FULL, STATE, WINDOW, Caches, Rig, WrongKV, prompt
from lmcache_ascend.testing.rig.compat import since
from tests.releases.helpers import LONG, needs, warm
from tests.releases.schedulers import with_stages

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


@needs("0.35", "a retention interval that vllm-ascend honours by default")
def test_the_device_keeps_only_the_windows_that_an_engines_would(npu):
    def device_hit(**launch):
        with Rig(None, caches=Caches([FULL, WINDOW]), **launch) as rig:
            rig.generate(prompt(2000))
            return 1000 - rig.generate(prompt(1000)).computed

    assert (device_hit(), device_hit(prefix_cache_retention_interval=128)) == (0, 896)


@needs("0.18", "the handshake")
def test_handshakes_have_the_keys_that_the_releases_worker_gives_them(start):
    """The method is run on its own, since importing its module would patch this whole process."""
    source = Path(vllm_ascend.__file__).with_name("worker") / "worker.py"
    name = "get_kv_connector_handshake_metadata"
    (method,) = [
        n for n in ast.walk(ast.parse(source.read_text())) if getattr(n, "name", 0) == name
    ]
    method.returns = None
    scope = vars(kv_transfer) | vars(parallel_state) | {"vllm_version_is": vllm_version_is}
    scope["get_pcp_group"] = lambda: SimpleNamespace(world_size=1)
    exec(ast.unparse(method), scope)

    rig, theirs = start(with_stages(), tensor_parallel_size=2, pipeline_parallel_size=2), []
    for worker in rig.workers:
        with worker.process():
            theirs.append(scope[name](worker))
    assert rig.core.model_executor.get_kv_connector_handshake_metadata() == theirs


def test_a_worker_starts_its_connector_under_its_own_current_config(start, monkeypatch):
    current, read_caches = [], layout.read_caches

    def note(vllm_config, *arguments):
        current.append(get_current_vllm_config().parallel_config is vllm_config.parallel_config)
        return read_caches(vllm_config, *arguments)

    monkeypatch.setattr(layout, "read_caches", note)
    start(tensor_parallel_size=2)
    assert current == [True, True]
