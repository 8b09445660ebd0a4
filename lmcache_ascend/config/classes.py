"""The classes that a setting chooses by a name of ours or by a module path.

An engine checks the names. Only a store imports the classes, since they may need LMCache.
"""

import importlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lmcache_ascend.config.secrets import quoted


@dataclass(frozen=True)
class ClassChoice:
    setting: str  # as an error names it
    built_in: Mapping[str, str]  # module paths, by name

    def path_of(self, choice: str) -> str:
        """Raises ValueError unless the choice is a known name or has the form of a module path."""
        path = self.built_in.get(choice, choice)
        if "." not in path or not all(part.isidentifier() for part in path.split(".")):
            raise self.error(choice, "is unknown")
        return path

    def load(self, choice: str, base: type) -> Any:
        """Imports the chosen subclass of `base`, or raises ValueError."""
        module, _, name = self.path_of(choice).rpartition(".")
        try:
            found = getattr(importlib.import_module(module), name)
        except Exception as error:
            raise self.error(choice, f"cannot be imported ({error})") from error
        if not (isinstance(found, type) and issubclass(found, base)):
            raise self.error(choice, f"is not a subclass of {base.__name__}")
        return found

    def error(self, choice: str, problem: str) -> ValueError:
        return ValueError(
            f"{self.setting}: {quoted(choice)} {problem}. Use {', '.join(self.built_in)} or a "
            "class's module path, such as my_package.my_module.MyClass"
        )


POLICIES = ClassChoice(
    "eviction_policy (LMCACHE_ASCEND_EVICTION_POLICY)",
    {
        "auto": "lmcache_ascend.store.policy.learned.LearnedPolicy",
        "learned": "lmcache_ascend.store.policy.learned.LearnedPolicy",
        "lru": "lmcache_ascend.store.policy.lru.LRUPolicy",
    },
)
TIERS = ClassChoice(
    "a type in tiers (LMCACHE_ASCEND_TIERS)",
    {
        "disk": "lmcache_ascend.store.tiers.disk.DiskTier",
        "remote": "lmcache_ascend.store.tiers.remote.RemoteTier",
    },
)
