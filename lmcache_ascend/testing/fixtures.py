"""Pytest fixtures. Ask for them with `pytest_plugins = ["lmcache_ascend.testing.fixtures"]`.

That puts the whole run on the fake NPU, or with `pytest --npu` on the real one.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import pytest

from lmcache_ascend.testing import simulation
from lmcache_ascend.testing.device import Npu
from lmcache_ascend.testing.engine import Engine
from lmcache_ascend.testing.lmcache_server import LMCacheServer
from lmcache_ascend.testing.models import write_tiny_lora, write_tiny_model
from lmcache_ascend.testing.server import Server
from lmcache_ascend.testing.store import private_store as private_store

_Vllm = TypeVar("_Vllm", Engine, Server)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--npu", action="store_true", help="run on a real NPU, not the fake one")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "fake_npu: needs the fake NPU, and is left out by --npu")
    if config.getoption("--npu"):
        if simulation.is_simulated() or not simulation.has_real_torch_npu():
            raise pytest.UsageError("--npu needs the real torch_npu, outside `simulate`")
    elif simulation.has_real_torch_npu():
        raise pytest.UsageError("torch_npu is installed, so there is no fake NPU here: pass --npu")
    else:
        try:
            simulation.activate()
        except simulation.SimulationError as error:
            raise pytest.UsageError(str(error)) from error


def pytest_report_header(config: pytest.Config) -> str:
    return "npu: real" if config.getoption("--npu") else "npu: fake"


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if config.getoption("--npu"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("fake_npu")])
        items[:] = [item for item in items if not item.get_closest_marker("fake_npu")]


@pytest.fixture
def npu() -> Iterator[Npu]:
    """The device, idle, with the fake's switches and counters reset before and after."""
    handle = Npu()
    handle.reset()
    yield handle
    handle.reset()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory: pytest.TempPathFactory) -> Callable[..., Path]:
    """`tiny_model(kind, seed=0, **settings)` gives a checkpoint's folder, written once a run."""
    folders: dict[str, Path] = {}

    def get(kind: str = "dense", **options: Any) -> Path:
        key = repr((kind, sorted(options.items())))
        if key not in folders:
            folders[key] = write_tiny_model(kind, tmp_path_factory.mktemp(kind), **options)
        return folders[key]

    return get


@pytest.fixture(scope="session")
def tiny_lora(tmp_path_factory: pytest.TempPathFactory) -> Callable[..., Path]:
    """`tiny_lora(seed=0)` writes an adapter for `tiny_model("dense")` into a new folder."""
    return lambda seed=0: write_tiny_lora(tmp_path_factory.mktemp("lora"), seed=seed)


@pytest.fixture
def start_engine(tmp_path: Path) -> Iterator[Callable[..., Engine]]:
    """`start_engine(model, env=..., **arguments)` gives an `Engine` that ends with the test."""
    yield from _starter(Engine, tmp_path)


@pytest.fixture(scope="module")
def start_shared_engine(
    tmp_path_factory: pytest.TempPathFactory,
) -> Iterator[Callable[..., Engine]]:
    """`start_engine` for a module's own fixtures: its engines end with the module."""
    yield from _starter(Engine, tmp_path_factory.mktemp("engines"))


@pytest.fixture
def start_server(tmp_path: Path) -> Iterator[Callable[..., Server]]:
    """`start_server(model, env=..., **arguments)` gives a `Server` that ends with the test."""
    yield from _starter(Server, tmp_path)


@pytest.fixture(scope="session")
def lmcache_server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[LMCacheServer]:
    """One `lmcache server` for the whole run. Its keys keep models in different folders apart."""
    with LMCacheServer(log=tmp_path_factory.mktemp("lmcache") / "server.log") as server:
        yield server


def _starter(kind: type[_Vllm], folder: Path) -> Iterator[Callable[..., _Vllm]]:
    logs = (folder / f"{kind.__name__.lower()}-{n}" / "vllm.log" for n in itertools.count())
    with contextlib.ExitStack() as running:

        def start(model: str | Path, **options: Any) -> _Vllm:
            return running.enter_context(kind(model, log=next(logs), **options))

        yield start
