"""The settings, with their types and defaults. docs/settings.md says what each one does."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields

from lmcache_ascend.config import values
from lmcache_ascend.config.secrets import redact

# LMCache has these settings too, so their variables are LMCACHE_*. The rest are LMCACHE_ASCEND_*.
_SHARED_WITH_LMCACHE = (
    *("chunk_size", "max_local_cpu_size", "local_cpu", "local_disk", "max_local_disk_size"),
    *("remote_url", "extra_config", "save_decode_cache", "force_skip_save", "min_retrieve_tokens"),
)
_POSITIONAL = (
    *_SHARED_WITH_LMCACHE,
    *("l2_adapters", "store", "store_dir", "lookup_timeout", "tier_timeout", "consumer_saves"),
    *("blocking_loads", "route", "copier", "weights_id", "strict", "notes", "sources"),
    *("prefill_only", "eviction_policy", "tiers"),
)
MAY_HOLD_SECRETS = ("remote_url", "extra_config", "l2_adapters", "tiers")


class SettingsError(ValueError):
    """A setting is wrong. The only error of ours that may stop start-up."""


@dataclass(frozen=True, repr=False)
class EngineSettings:
    """What the connector reads in an engine's scheduler and workers."""

    chunk_size: values.ChunkTokens = 256
    save_decode_cache: values.Flag = True
    force_skip_save: values.Flag = False
    min_retrieve_tokens: values.Tokens = 0
    consumer_saves: values.Flag = False
    prefill_only: values.Flag = False  # a promise that this producer never decodes
    blocking_loads: values.Flag = False  # load inside the step, not in the background
    route: values.RouteName = "auto"
    copier: values.CopierName = "auto"
    copy_cores: values.Cores = 4  # at most, for a launch of the kernel: the model needs the rest
    max_mapped_size: values.Gib = 64.0  # for the direct route; a device has failed at about 200 GB
    weights_id: values.Text | None = None
    kv_events: values.Flag = True  # add ours to vLLM's, if those are on
    strict: values.Flag = False  # a bug of ours raises, where it would switch caching off
    reuse_across_tp: values.Flag = False  # store each KV head apart


@dataclass(frozen=True, repr=False)
class StoreSettings:
    """Where a host store is, and how it runs. An engine needs them to find or start one."""

    store: values.Name = "default"
    store_dir: values.Directory | None = None  # holds one socket directory per store name
    max_local_cpu_size: values.PoolGib = 5.0  # per worker
    local_cpu: values.Flag = True
    eviction_policy: values.ClassName = "auto"  # a name, or a class by its module path
    local_disk: values.Directories | None = None
    max_local_disk_size: values.Gib = 0.0  # for all of those directories together
    remote_url: values.Url | None = None
    extra_config: values.Options | None = None  # the options of remote_url
    l2_adapters: values.Specs = ()  # more tiers, as LMCache's own adapter specs
    tiers: values.TierSpecs = ()  # more tiers, each by name or module path
    lookup_timeout: values.Seconds = 1.0  # a request's wait for the host store
    tier_timeout: values.Seconds = 2.0  # its further wait for lower tiers; see `has_fixed_wait`
    max_age: values.Age | None = None  # seconds for which KV is served after it was computed
    tenant_quota: values.Share | None = None  # of the pool, and of each disk
    max_pinned: values.ShareOrZero = 0.25  # of the pool
    compression: values.Flag = False  # of what is written to lower tiers

    @property
    def has_lower_tier(self) -> bool:
        return bool(self.local_disk or self.remote_url or self.l2_adapters or self.tiers)

    def pool_bytes(self, workers: int) -> int | None:
        """The pool that these settings ask for, or None if the store is to choose its size."""
        gib = self.max_local_cpu_size
        return None if gib == "auto" else int(gib * workers * 2**30)

    def shown(self) -> dict[str, object]:
        """Every setting as it may be printed: without secrets."""
        return {each.name: getattr(self, each.name) for each in fields(self) if each.compare} | {
            "remote_url": self.remote_url and redact(self.remote_url),
            "extra_config": self.extra_config and dict.fromkeys(self.extra_config, "***"),
            "l2_adapters": [spec.get("type") for spec in self.l2_adapters],
            "tiers": [spec.get("type") for spec in self.tiers],
        }


@dataclass(frozen=True, repr=False)
class _PositionalOrder:
    """Fixes the released order of `Settings(...)`: a dataclass puts its last base's names first."""

    __annotations__ = dict.fromkeys(_POSITIONAL, object)


@dataclass(frozen=True, repr=False)
class Settings(StoreSettings, EngineSettings, _PositionalOrder):
    """Both records, as `load_settings` returns them. Code takes the one that it needs."""

    # What the operator should be told once, a line each, and where each given value came from.
    notes: tuple[str, ...] = field(default=(), compare=False)
    sources: Mapping[str, str] = field(default_factory=dict, compare=False)

    @property
    def has_fixed_wait(self) -> bool:
        """Whether `tier_timeout` was given. If not, the wait follows the tiers' speed."""
        return "tier_timeout" in self.sources

    def __repr__(self) -> str:
        listed = ", ".join(f"{name}={value!r}" for name, value in self.shown().items())
        return f"Settings({listed})"


FIELDS = {each.name: each for each in fields(Settings) if each.compare}  # what a user can set


def variable(name: str) -> str:
    """The environment variable of a setting, or of a key that only LMCache has."""
    is_ours = name in FIELDS and name not in _SHARED_WITH_LMCACHE
    return f"LMCACHE_{'ASCEND_' if is_ours else ''}{name.upper()}"
