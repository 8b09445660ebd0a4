import os

import numpy as np
import pytest
from safetensors.numpy import save_file

from lmcache_ascend.integration.vllm.identity.content import UnknownContent, content_digest
from lmcache_ascend.integration.vllm.identity.weights import NotDownloaded, fingerprint, locate
from tests.integration.vllm.identity import checkpoints


def modelslim(folder, changed=None):
    checkpoints.write_shards(folder, changed, stem="quant_model_weights")
    (folder / "quant_model_description.json").write_text('{"k_proj": "W8A8"}')
    return folder


def in_subfolder(folder, changed=None):
    return checkpoints.write_shards(folder, changed, subfolder="tensors")


def one_file(folder, changed=None):
    folder.mkdir(exist_ok=True)
    file = folder / f"{folder.name}.gguf"
    file.write_bytes(b"".join(t.tobytes() for t in checkpoints.tensors(changed).values()))
    return file


def pickled(folder, changed=None, **options):
    import torch

    folder.mkdir(exist_ok=True)
    state = {name: torch.from_numpy(t) for name, t in checkpoints.tensors(changed).items()}
    torch.save(state, folder / "pytorch_model.bin", **options)
    return folder


@pytest.mark.parametrize(
    "write",
    [
        *(checkpoints.write, checkpoints.write_shards, modelslim, in_subfolder, one_file),
        pytest.param(pickled, marks=pytest.mark.slow),
    ],
)
def test_each_tensor_counts_and_the_path_does_not(tmp_path, write):
    first = fingerprint(write(tmp_path / "a"))
    assert fingerprint(write(tmp_path / "b")) == first
    changed = {fingerprint(write(tmp_path / "a", n)) for n in ("embed", "k_proj", "v_proj", "norm")}
    assert len(changed - {first}) == 4


def test_known_digests(tmp_path):
    assert fingerprint(checkpoints.write(tmp_path)).hex()[:32] == "c659ecac3ab6017b4b26ce6e3a1932f7"
    value = {"é": [None, True, 1, 1.0, "1", b"1"], "array": np.arange(6, dtype="<i2")}
    assert content_digest(value).hex()[:32] == "09ee4d70e4f1b18855f506d21bb4dde3"


@pytest.mark.parametrize(
    ("size", "index"), [(4096, 0), (4096, 2345), (4096, -1), (10**6, 0), (10**6, -1)]
)
def test_one_value_shows_in_a_small_tensor_or_at_the_ends_of_a_large_one(tmp_path, size, index):
    tensor = np.zeros(size, np.float32)
    save_file({"w": tensor}, tmp_path / "model.safetensors")
    before = fingerprint(tmp_path)
    tensor[index] = 1
    save_file({"w": tensor}, tmp_path / "model.safetensors")
    assert fingerprint(tmp_path) != before


def test_names_shapes_and_types_count(tmp_path):
    zeros, found = np.zeros(8, np.int32), set()
    for state in ({"a": zeros}, {"b": zeros}, {"a": zeros.reshape(2, 4)}, {"a": zeros.view("f4")}):
        save_file(state, tmp_path / "model.safetensors")
        found.add(fingerprint(tmp_path))
    assert len(found) == 4


def test_modelslim_description_and_rotation_count(tmp_path):
    found = {fingerprint(modelslim(tmp_path))}
    (tmp_path / "quant_model_description.json").write_text('{"k_proj": "W8A8_DYNAMIC"}')
    found.add(fingerprint(tmp_path))
    for changed in (None, "norm"):
        checkpoints.write(tmp_path / "optional", changed, name="quarot.safetensors")
        found.add(fingerprint(tmp_path))
    assert len(found) == 4


def test_files_that_are_not_loaded_do_not_count(tmp_path):
    before = fingerprint(checkpoints.write(tmp_path))
    checkpoints.write(tmp_path / "checkpoint-500", "norm")
    for name in ("README.md", "training_args.bin", "optimizer.pt", "tokenizer.json"):
        (tmp_path / name).write_text("anything")
    os.mkfifo(tmp_path / "pipe.safetensors")
    assert fingerprint(tmp_path) == before


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: b"version https://git-lfs.github.com/spec/v1\n",
        lambda data: (2).to_bytes(8, "little") + b"17",
        lambda data: (8).to_bytes(8, "little") + b'{"a":{}}',
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage):
    file = checkpoints.write(tmp_path) / "model.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(UnknownContent, match=r"model\.safetensors' is malformed"):
        fingerprint(tmp_path)


def test_a_folder_without_weights_has_no_fingerprint(tmp_path):
    (tmp_path / "quant_model_description.json").write_text("{}")
    with pytest.raises(UnknownContent, match="holds no weights"):
        fingerprint(tmp_path)


@pytest.mark.slow
def test_hugging_face_ids_are_found_in_the_cache(tmp_path):
    old = checkpoints.write_hub_entry(tmp_path, "a" * 40)
    new = checkpoints.write_hub_entry(tmp_path, "b" * 40, "norm")
    assert locate("acme/tiny", None, str(tmp_path)) == new
    assert locate("acme/tiny", "a" * 40, str(tmp_path)) == old
    with pytest.raises(NotDownloaded):
        locate("acme/other", None, str(tmp_path))
    next(new.glob("*-00002-*")).unlink()
    with pytest.raises(NotDownloaded, match="not wholly"):
        locate("acme/tiny", None, str(tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("place", ["models/acme--tiny/snapshots/master", "models/acme/tiny"])
def test_modelscope_ids_are_found_in_the_cache(tmp_path, monkeypatch, place):
    monkeypatch.setenv("HOME", str(tmp_path))
    from vllm import envs

    monkeypatch.setattr(envs, "VLLM_USE_MODELSCOPE", True, raising=False)
    folder = checkpoints.write_shards(tmp_path / place)
    assert locate("acme/tiny", None, str(tmp_path)) == folder
    with pytest.raises(NotDownloaded):
        locate("acme/other", None, str(tmp_path))
