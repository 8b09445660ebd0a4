"""Lets the fake add stand-in modules, and patch other packages when they are imported."""

import importlib.abc
import importlib.machinery
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NoReturn

Patch = Callable[[Any], None]

_patches: defaultdict[str, list[Patch]] = defaultdict(list)


def add_module(name: str, **attributes: object) -> ModuleType:
    """Makes `name` importable, with any parent that is not imported yet."""
    module = ModuleType(name)
    module.__path__ = []
    module.__spec__ = importlib.machinery.ModuleSpec(name, None, is_package=True)
    vars(module).update(attributes)
    sys.modules[name] = module
    parent, _, leaf = name.rpartition(".")
    if parent:
        setattr(sys.modules.get(parent) or add_module(parent), leaf, module)
    return module


def absent(name: str) -> Callable[..., NoReturn]:
    """Returns a stand-in that other packages can import, and that raises if it is called."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(f"the fake NPU has no {name}")

    return refuse


def after_import(name: str, patch: Patch) -> None:
    """Calls `patch` on that module as it is imported, or now if it is imported already."""
    if name in sys.modules:
        patch(sys.modules[name])
        return
    if not _patches:
        sys.meta_path.insert(0, _PatchingFinder())
    _patches[name].append(patch)


class _PatchingFinder(importlib.abc.MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in _patches:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec is not None and spec.origin is not None:
            spec.loader = _PatchingLoader(name, spec.origin)
        return spec


class _PatchingLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        for patch in _patches[self.name]:
            patch(module)
