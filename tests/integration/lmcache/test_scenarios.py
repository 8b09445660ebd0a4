"""LMCache's own scenarios for device operations, from its source distribution, on ours."""

import importlib.util
import os
import subprocess
import sys
import tarfile
import tempfile
from importlib import metadata
from pathlib import Path

import pytest

from lmcache_ascend.testing.emulator import cache_dir

pytestmark = pytest.mark.slow

SCENARIOS = """
    alloc_free_numa_ptr alloc_free_pinned_numa_ptr alloc_free_pinned_ptr alloc_free_shm_pinned_ptr
    calculate_cdf decode_fast_new decode_fast_prefsum dispatcher_integration encode_fast_new
    get_gpu_pci_bus_id lmcache_memcpy_async load_and_reshape_flash multi_layer_block_kv_transfer
    multi_layer_kv_transfer record_drain_completion record_drain_event reshape_and_cache_back_flash
    rotary_embedding_k_fused single_layer_kv_transfer transfer_direction_enum
""".split()  # noqa: SIM905


def download(version, target):
    """Takes the one file from the source of the release that is installed."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        # pip reads the metadata by LMCache's setup.py, and would first install a torch for it.
        options = ["--no-deps", "--no-binary=lmcache", "--no-build-isolation", "--dest", scratch]
        command = [sys.executable, "-m", "pip", "download", *options, f"lmcache=={version}"]
        subprocess.run(command, env=os.environ | {"NO_CUDA_EXT": "1"}, check=True)
        with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as source:
            member = source.extractfile(f"lmcache-{version}/tests/v1/test_torch_ops.py")
            Path(scratch, target.name).write_bytes(member.read())
        Path(scratch, target.name).rename(target)


@pytest.fixture(scope="module")
def theirs():
    version = metadata.version("lmcache")
    path = cache_dir() / f"lmcache-{version}" / "scenarios.py"
    if not path.is_file():
        download(version, path)
    spec = importlib.util.spec_from_file_location("lmcache_scenarios", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_no_scenario_is_left_out(theirs):
    assert sorted(theirs.SCENARIO_REGISTRY) == SCENARIOS


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_scenario(theirs, npu, monkeypatch, name):
    from lmcache import device_ops, lmcache_native

    # The scenarios try vllm-ascend's formats only on what they take for the torch operators, and
    # there they look for two of LMCache's types.
    monkeypatch.setattr(theirs, "_py_ops", device_ops)
    for kind in ("EngineKVFormat", "TransferDirection"):
        monkeypatch.setattr(device_ops, kind, getattr(lmcache_native, kind), raising=False)
    assert theirs.SCENARIO_REGISTRY[name](device_ops, "npu")
    if npu.is_fake and name == "multi_layer_block_kv_transfer":
        assert npu.counters()["launches"]
