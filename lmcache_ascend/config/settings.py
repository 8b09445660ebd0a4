"""The settings, each with its default and the kind of value that it takes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from lmcache_ascend.config import values
from lmcache_ascend.config.values import Kind


class SettingsError(ValueError):
    """A setting is wrong. The only error of ours that may stop start-up."""


def _lmcache(default: Any, kind: Kind) -> Any:
    return field(default=default, metadata={"kind": kind, "prefix": "LMCACHE_"})


def _own(default: Any, kind: Kind) -> Any:
    return field(default=default, metadata={"kind": kind, "prefix": "LMCACHE_ASCEND_"})


@dataclass(frozen=True, repr=False)
class Settings:
    chunk_size: int = _lmcache(256, values.tokens(minimum=1))
    max_local_cpu_size: float = _lmcache(5.0, values.GIB)  # per worker
    local_cpu: bool = _lmcache(True, values.FLAG)
    local_disk: str | None = _lmcache(None, values.DIRECTORIES)
    max_local_disk_size: float = _lmcache(0.0, values.GIB)  # for the whole directory
    remote_url: str | None = _lmcache(None, values.URL)
    extra_config: Mapping[str, Any] | None = _lmcache(None, values.OPTIONS)  # of the remote tier
    save_decode_cache: bool = _lmcache(True, values.FLAG)
    force_skip_save: bool = _lmcache(False, values.FLAG)
    min_retrieve_tokens: int = _lmcache(0, values.tokens(minimum=0))
    l2_adapters: tuple[Mapping[str, Any], ...] = _own((), values.ADAPTERS)  # LMCache's own specs
    store: str = _own("default", values.NAME)
    store_dir: str | None = _own(None, values.DIRECTORY)  # holds one socket directory per name
    lookup_timeout: float = _own(1.0, values.SECONDS)  # a request's wait for the host store
    tier_timeout: float = _own(2.0, values.SECONDS)  # its further wait for lower tiers
    consumer_saves: bool = _own(False, values.FLAG)
    blocking_loads: bool = _own(False, values.FLAG)  # inside the step, not in the background
    route: str = _own("auto", values.one_of("auto", "direct", "staged", "bounce"))
    copier: str = _own("auto", values.one_of("auto", "kernel", "torch"))
    weights_id: str | None = _own(None, values.TEXT)
    strict: bool = _own(False, values.FLAG)  # a bug of ours raises, and does not stop caching

    # What the operator should be told once, a line each, and where each given value came from.
    notes: tuple[str, ...] = field(default=(), compare=False)
    sources: Mapping[str, str] = field(default_factory=dict, compare=False)

    def shown(self) -> dict[str, Any]:
        """Every setting as it may be printed: without secrets."""
        return {name: known.kind.show(getattr(self, name)) for name, known in KNOWN.items()}

    def __repr__(self) -> str:
        listed = ", ".join(f"{name}={value!r}" for name, value in self.shown().items())
        return f"Settings({listed})"


class Known(NamedTuple):
    kind: Kind
    variable: str


KNOWN = {
    each.name: Known(each.metadata["kind"], each.metadata["prefix"] + each.name.upper())
    for each in fields(Settings)
    if each.metadata
}
