"""Carries a real allocation out of the process that made it, to be rebuilt on a rig's ranks."""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass(eq=False)
class _Memory:
    size: int


@dataclass(eq=False)
class _View:
    memory: _Memory
    dtype: torch.dtype
    geometry: tuple  # shape, strides and offset


def _mapped(value, convert, done):
    """Keeps the containers, and which members are one and the same."""
    if id(value) not in done:
        if isinstance(value, dict):
            done[id(value)] = {name: _mapped(v, convert, done) for name, v in value.items()}
        elif isinstance(value, tuple | list):
            done[id(value)] = type(value)(_mapped(member, convert, done) for member in value)
        else:
            done[id(value)] = convert(value)
    return done[id(value)]


@dataclass
class Blueprint:
    config: Any
    views: dict = field(repr=False)

    def for_rig(self, groups, is_draft=lambda layer: False):
        """A cache factory. `groups` tell the stand-in model, not the connector, what to read."""
        from lmcache_ascend.testing.rig import RankCaches

        def factory(vllm_config):
            memories = {}

            def build(view):
                if view.memory not in memories:
                    size = view.memory.size
                    memories[view.memory] = torch.empty(size, dtype=torch.int8, device="npu")
                return memories[view.memory].view(view.dtype).as_strided(*view.geometry)

            tensors = _mapped(self.views, build, {})
            drafts = frozenset(filter(is_draft, tensors))
            config = copy.deepcopy(self.config)
            return RankCaches(config, tensors, groups, [0] * len(groups), drafts)

        return factory


def draw(family, arguments):
    """Runs in a child."""
    from tests.layouts import startup

    _, config, caches = startup.allocate(family, **arguments)
    memories = {}

    def describe(tensor):
        storage = tensor.untyped_storage()
        memory = memories.setdefault(storage.data_ptr(), _Memory(storage.nbytes()))
        geometry = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
        return _View(memory, tensor.dtype, geometry)

    return Blueprint(config, _mapped(caches, describe, {}))
