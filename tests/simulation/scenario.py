"""What a seed decides before the first request."""

import random
from dataclasses import dataclass, replace

FAULTS = (
    "slow_store",
    "stalled_store",
    "killed_store",
    "crashing_store",
    "cleared_store",
    "full_pool",
    "lagging_rank",
    "failed_copy",
    "refused_copy",
    "long_pause",
    "reset_cache",
    "new_weights",
)
TIER_FAULTS = ("slow_tier", "full_tier", "lossy_tier", "hung_tier", "refusing_tier")
COPY_FAULTS = ("failed_copy", "refused_copy")
CACHES = ("dense", "mla", "window", "state", "window+state")

SPAN = 4  # tokens in a block
MAX_PROMPT = 56
MAX_OUTPUT = 12
LOOKUP_SECONDS = 0.05
TIER_SECONDS = 0.1  # where the wait for lower tiers is fixed


@dataclass(frozen=True)
class Scenario:
    seed: int
    caches: str = "dense"
    drafts: int = 0
    tensor_ranks: int = 2
    stages: int = 1
    hosts: int = 1
    async_scheduling: bool = True
    prefix_caching: bool = False
    priorities: bool = False
    step_tokens: int = 256
    device_requests: float = 2  # how many of the longest requests fit on the device
    pool_pages: int = 200  # an object takes one
    chunk_tokens: int = 2 * SPAN
    patience: int = 2  # how often a healthy device says "not yet" before a copy ends
    blocking_loads: bool = False
    route: str = "staged"
    copier: str = "kernel"
    failure_policy: str = "recompute"
    faults: tuple[str, ...] = ()
    role: str = "kv_producer"
    disks: int = 0  # directories on each host
    has_remote: bool = False  # one for all hosts
    local_cpu: bool = True
    has_fixed_wait: bool = False
    salts: tuple[str | None, ...] = (None,)
    max_age: float | None = None
    tenant_quota: float | None = None
    has_hints: bool = False  # some requests pin, unpin or prefetch

    @classmethod
    def of(cls, seed):
        """Every second hundred of seeds has lower tiers, and every third seed has tenants."""
        scenario = cls._in_memory(seed)
        scenario = scenario._with_tiers() if seed % 200 >= 100 else scenario
        return scenario._with_tenants() if seed % 3 == 2 else scenario

    def _with_tenants(self):
        draw = random.Random(f"tenants {self.seed}")
        return replace(
            self,
            salts=(None, "alice", "bob"),
            max_age=draw.choice([None, 1, 1, 3]),
            tenant_quota=draw.choice([None, 0.3, 0.6]),
            has_hints=True,
            faults=(*self.faults, "purged_tenant"),
        )

    def _with_tiers(self):
        draw = random.Random(f"tiers {self.seed}")
        disks = draw.choice([0, 1, 1, 3])
        return replace(
            self,
            disks=disks,
            has_remote=not disks or draw.random() < 0.5,
            local_cpu=draw.random() < 0.7,
            has_fixed_wait=draw.random() < 0.3,
            pool_pages=draw.choice([30, 60, 200]),
            faults=(*self.faults[::2], *(f for f in TIER_FAULTS if draw.random() < 0.7)),
        )

    @classmethod
    def _in_memory(cls, seed):
        draw = random.Random(seed)
        caches = CACHES[seed % len(CACHES)]
        tensor_ranks, stages = draw.choice([(1, 1), (2, 1), (2, 1), (2, 1), (4, 1), (1, 2)])
        route = draw.choice(["direct", "staged", "staged", "bounce"])
        drafts = draw.choice([0, 0, 2])
        blocking_loads = seed % 25 in (20, 21)  # dense or MLA
        fatal = COPY_FAULTS if blocking_loads else ()
        return cls(
            seed=seed,
            caches=caches,
            drafts=drafts,
            tensor_ranks=tensor_ranks,
            stages=stages,
            hosts=min(draw.choice([1, 1, 2]), tensor_ranks * stages),
            # Without it, stages and a drafter hang the rig even if it has no connector.
            async_scheduling=draw.random() < 0.6 or (stages > 1 and drafts > 0),
            # Without it, vLLM keeps no recurrent state at block boundaries.
            prefix_caching=draw.random() < 0.6 or "state" in caches,
            priorities=draw.random() < 0.3,
            step_tokens=draw.choice([24, 64, 256]),
            device_requests=draw.choice([1.1, 1.5, 2, 4]),
            pool_pages=draw.choice([30, 200, 800]),
            chunk_tokens=draw.choice([1, 2, 2, 3]) * SPAN,
            patience=draw.choice([0, 2, 5]),
            blocking_loads=blocking_loads,
            route=route,
            copier="kernel" if route == "direct" or draw.random() < 0.8 else "torch",
            failure_policy="fail" if "state" in caches else draw.choice(["fail", "recompute"]),
            # Faults hide each other's effects, so each seed has only some.
            faults=tuple(fault for fault in FAULTS if draw.random() < 0.6 and fault not in fatal),
            # vLLM holds a freed block back from a step in flight only for a consumer.
            role=draw.choice(["kv_producer", "kv_producer", "kv_both"]),
        )

    @property
    def has_tiers(self):
        return bool(self.disks or self.has_remote)

    @property
    def ranks(self):
        return self.tensor_ranks * self.stages
