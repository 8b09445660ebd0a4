"""All that decides how a store runs, apart from its address.

A store gives its recipe to every client. A client can then say how its own settings differ, and
can start the same store again after a crash. A recipe holds passwords, so it stays in memory and
never leaves the client.
"""

import dataclasses
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass

from lmcache_ascend.config import StoreSettings

# The settings that a store reads. It gets the pool's size in bytes.
_SETTINGS = (
    "local_cpu",
    "local_disk",
    "max_local_disk_size",
    "remote_url",
    "extra_config",
    "l2_adapters",
    "lookup_timeout",
    "tier_timeout",
    "eviction_policy",
    "tiers",
    "max_age",
    "tenant_quota",
    "max_pinned",
    "compression",
)
# The variables that the remote tiers' clients read, by their prefixes.
_VARIABLES = ("AWS_", "SSL_CERT_", "MC_", "MOONCAKE_", "LMCACHE_RESP_")


@dataclass(frozen=True)
class Recipe:
    settings: StoreSettings
    pool_bytes: int | None  # None for `auto`. A running store gives the size that it chose
    variables: dict[str, str] = dataclasses.field(repr=False)
    device_bytes: int = 0  # as in `Hello`; only for starting a store

    @classmethod
    def of(cls, settings: StoreSettings, pool_bytes: int | None, device_bytes: int = 0) -> "Recipe":
        """With the variables of this process."""
        variables = {k: v for k, v in os.environ.items() if k.startswith(_VARIABLES)}
        return cls(settings, pool_bytes, variables, device_bytes)

    def dumps(self) -> str:
        values = {name: getattr(self.settings, name) for name in _SETTINGS}
        return json.dumps([values, self.pool_bytes, self.variables])

    @classmethod
    def loads(cls, text: str, own: StoreSettings) -> "Recipe":
        """The address comes from `own`, since each container may mount it at another path."""
        values, pool_bytes, variables = json.loads(text)
        # A store of an earlier release lacks the later settings, and runs as these values say.
        defaults = StoreSettings(eviction_policy="lru")
        values = {name: values.get(name, getattr(defaults, name)) for name in _SETTINGS}
        for name in "l2_adapters", "tiers":
            values[name] = tuple(values[name])
        settings = dataclasses.replace(own, **values)
        return cls(settings, pool_bytes, variables)

    def environment(self) -> dict[str, str]:
        """This process's variables, with the recipe's in place of those that the tiers read."""
        others = {k: v for k, v in os.environ.items() if not k.startswith(_VARIABLES)}
        return others | self.variables

    def differences(self, wanted: "Recipe") -> Iterator[str]:
        """A line for the log, with no secret, for each setting that an engine wanted otherwise."""
        joined = "Joined a running KV store, whose"
        if self.pool_bytes and wanted.pool_bytes and self.pool_bytes != wanted.pool_bytes:
            yield (
                f"{joined} pool stays at {self.pool_bytes / 2**30:.3g} GiB; this engine's "
                f"max_local_cpu_size asks for {wanted.pool_bytes / 2**30:.3g} GiB."
            )
        shown, wanted_shown = self.settings.shown(), wanted.settings.shown()
        for name in _SETTINGS:
            if getattr(self.settings, name) != getattr(wanted.settings, name):
                is_hidden = shown[name] == wanted_shown[name]
                ours = "differs in a part not shown" if is_hidden else f"is {wanted_shown[name]}"
                yield f"{joined} {name} stays {shown[name]}; this engine's {ours}."
