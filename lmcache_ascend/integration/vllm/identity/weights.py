"""Finds a checkpoint on this host, and fingerprints it by a sample of every tensor."""

import json
import os
import re
import zipfile
from collections.abc import Iterator
from hashlib import sha256
from pathlib import Path
from typing import BinaryIO, NamedTuple

from lmcache_ascend.core.keys import digest
from lmcache_ascend.integration.vllm.identity.content import UnknownContent

SAMPLES_PER_TENSOR = 4
SAMPLE_BYTES = 4096
_MAX_HEADER_BYTES = 100_000_000  # the safetensors format's own limit

# ModelSlim keeps its rotation matrices in `optional/`.
_SAFETENSORS = ("*.safetensors", "optional/*.safetensors")
_OTHER_WEIGHTS = ("*.bin", "*.pt", "*.pth", "*.gguf")
_TRAINING_STATE = ("optimizer", "scheduler", "scaler", "rng_state", "training_args")
# Files that say how the tensors are used. The model's own configuration comes from vLLM.
_DESCRIPTIONS = (
    "*quant*.json",
    "*.safetensors.index.json",
    "*processor_config.json",
    "adapter_config.json",
    "modeling*.py",
)


class NotDownloaded(UnknownContent):
    """The name is no local path, and the hub's cache does not hold all of it yet."""


class _Span(NamedTuple):
    """A range of bytes in a file."""

    start: int
    end: int


class _Contents(NamedTuple):
    header: bytes  # the names, types and sizes of the file's tensors
    tensors: list[_Span]


def locate(name: str, revision: str | None = None, download_dir: str | None = None) -> Path:
    """The local path of a folder, a file or a hub id. Never uses the network."""
    path = Path(os.path.expanduser(name))
    if path.exists():
        return path
    try:
        path = Path(_cached_snapshot(name, revision, download_dir))
    except Exception as error:  # each hub client has errors of its own
        raise NotDownloaded(f"{name!r} is neither a local path nor in the hub's cache") from error
    weights = _weight_files(path, pickled=False)
    if not weights or _lacks_shards(weights):
        raise NotDownloaded(f"{name!r} is not wholly in the hub's cache")
    return path


def checkpoint_files(path: Path, pickled: bool = False) -> list[Path]:
    """The files that decide a checkpoint's weights. `pickled` ignores safetensors files."""
    if path.is_file():
        return [path]
    weights = _weight_files(path, pickled)
    if not weights:
        raise UnknownContent(f"{str(path)!r} holds no weights")
    return sorted({*weights, *_matching(path, _DESCRIPTIONS)})


def fingerprint(path: Path, pickled: bool = False) -> bytes:
    """A digest of `checkpoint_files`. Raises UnknownContent or OSError if one cannot be read."""
    parts = []
    for file in checkpoint_files(path, pickled):
        name = "" if file == path else os.path.relpath(file, path)
        try:
            parts += [os.fsencode(name), _file_digest(file)]
        except (ValueError, LookupError, TypeError, zipfile.BadZipFile) as error:
            raise UnknownContent(f"{str(file)!r} is malformed: {error!r}") from error
    return digest(*parts)


def _cached_snapshot(name: str, revision: str | None, download_dir: str | None) -> str:
    from vllm import envs

    if envs.VLLM_USE_MODELSCOPE:
        from modelscope.hub.snapshot_download import snapshot_download as from_modelscope

        return from_modelscope(
            model_id=name, revision=revision, cache_dir=download_dir, local_files_only=True
        )
    from huggingface_hub import snapshot_download

    # vLLM downloads only the files that it needs, so no particular file is asked for here.
    return snapshot_download(
        name, revision=revision, cache_dir=download_dir, local_files_only=True, ignore_patterns="*"
    )


def _matching(folder: Path, patterns: tuple[str, ...]) -> set[Path]:
    return {file for pattern in patterns for file in folder.glob(pattern) if file.is_file()}


def _weight_files(folder: Path, pickled: bool) -> set[Path]:
    files = set() if pickled else _matching(folder, _SAFETENSORS) | _indexed_shards(folder)
    if not any(file.parent.name != "optional" for file in files):
        files |= _matching(folder, _OTHER_WEIGHTS)
    return {file for file in files if not file.name.startswith(_TRAINING_STATE)}


def _indexed_shards(folder: Path) -> set[Path]:
    """The weight files that the folder's indexes name, which may be in other folders."""
    names: set[str] = set()
    for index in _matching(folder, ("*.safetensors.index.json",)):
        try:
            names.update(json.loads(index.read_bytes())["weight_map"].values())
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise UnknownContent(f"{str(index)!r} is malformed: {error!r}") from error
    return {folder / name for name in names if (folder / name).is_file()}


def _lacks_shards(files: set[Path]) -> bool:
    totals = [int(match[1]) for file in files if (match := re.search(r"-of-(\d+)\.", file.name))]
    return any(totals.count(total) < total for total in set(totals))


def _file_digest(path: Path) -> bytes:
    hasher = sha256()
    with path.open("rb") as file:
        if path.suffix == ".safetensors":
            header, tensors = _safetensors_contents(file)
        elif zipfile.is_zipfile(file):
            header, tensors = _zip_contents(file)
        else:  # its tensors cannot be told apart, so all of it is read
            file.seek(0)
            while block := file.read(1 << 20):
                hasher.update(block)
            return hasher.digest()
        hasher.update(digest(header))
        samples = [sample for tensor in sorted(tensors) for sample in _samples(tensor)]
        # All reads are announced first, so that a network file system fetches them in parallel.
        for start, end in samples:
            os.posix_fadvise(file.fileno(), start, end - start, os.POSIX_FADV_WILLNEED)
        for start, end in samples:
            sample = os.pread(file.fileno(), end - start, start)
            if len(sample) < end - start:
                raise ValueError("the file ends before its last tensor")
            hasher.update(sample)
    return hasher.digest()


def _safetensors_contents(file: BinaryIO) -> _Contents:
    length = int.from_bytes(file.read(8), "little")
    if length > _MAX_HEADER_BYTES:
        raise ValueError("no safetensors header")
    header = file.read(length)
    entries = json.loads(header)
    spans = [entries[name]["data_offsets"] for name in entries if name != "__metadata__"]
    data = 8 + length
    return _Contents(header, [_Span(data + start, data + end) for start, end in spans])


def _zip_contents(file: BinaryIO) -> _Contents:
    """`torch.save` writes a zip archive, with one member and its checksum for each tensor."""
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
    header = json.dumps([(m.filename, m.file_size, m.CRC) for m in members]).encode()
    spans = [_Span(m.header_offset, m.header_offset + m.compress_size) for m in members]
    return _Contents(header, spans)


def _samples(tensor: _Span) -> Iterator[_Span]:
    """All of a small tensor. Of a large one, even samples from its first byte to its last."""
    start, end = tensor
    if end - start > SAMPLES_PER_TENSOR * SAMPLE_BYTES:
        room = end - start - SAMPLE_BYTES
        for index in range(SAMPLES_PER_TENSOR):
            offset = start + room * index // (SAMPLES_PER_TENSOR - 1)
            yield _Span(offset, offset + SAMPLE_BYTES)
    elif end > start:
        yield tensor
