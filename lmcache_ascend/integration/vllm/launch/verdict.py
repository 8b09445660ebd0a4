"""Decides what follows from a launch line's effects: a stop, no caching, warnings or other keys.

A "half" is an engine that only prefills or only decodes; see `Launch.is_half`.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from lmcache_ascend.config import SettingsError
from lmcache_ascend.core.labels import Role
from lmcache_ascend.integration.vllm.compat import releases
from lmcache_ascend.integration.vllm.launch import prefills
from lmcache_ascend.integration.vllm.launch.effects import ANY_ROLE, EFFECTS, Effect, Harm
from lmcache_ascend.integration.vllm.launch.line import Launch
from lmcache_ascend.integration.vllm.plugin import NAME

_SERIOUS = (Harm.WRONG, Harm.REFUSED, Harm.STALL)


@dataclass(frozen=True)
class Concern:
    """What the operator is told about one effect."""

    name: str
    problem: str
    cure: str

    def __str__(self) -> str:
        return f"{self.problem} {self.cure}"


_MISPLACED_DRAFTS = Concern(
    "pipeline drafts",
    "with pipeline stages and no asynchronous scheduling, vLLM runs drafts before the token that "
    "they follow, with or without a connector, and its KV cannot be trusted.",
    "Add --async-scheduling where the release allows it, or remove --speculative-config.",
)
_MIXED_BATCHES = Concern(
    "mixed batches",
    "In torchair mode this release stops the engine at the first batch that has both a prefill and "
    "a decode, with or without a connector.",
    "Enable AscendScheduler, without chunked prefill.",
)


def check(launch: Launch) -> None:
    """Raises SettingsError, with a `Concern`, where the engine would answer wrongly."""
    if reason := reason_to_stop(launch):
        raise SettingsError(reason)


def reason_to_stop(launch: Launch) -> Concern | None:
    """The first effect that would give wrong answers, even with caching off."""
    fatal = (Harm.REFUSED,) if launch.is_half else (Harm.WRONG, Harm.REFUSED)
    return next((_concern(effect, launch) for effect in _effects(launch, *fatal)), None)


def warnings(launch: Launch) -> list[Concern]:
    """What to log for an engine that may start."""
    effects = _effects(launch, Harm.STALL, Harm.ANSWERS, Harm.SECURITY, Harm.SPEED)
    # A half cannot change its role, so it is warned only of effects that apply to every role.
    concerns = [_concern(e, launch) for e in effects if e.roles == ANY_ROLE or not launch.is_half]
    if launch.role == Role.PRODUCER and (effect := _broken_phase(launch)):
        problem = f"{NAME} takes this engine for one that only prefills. {effect.what}."
        concerns.append(Concern(effect.name, problem, "Never let it decode."))
    if prefills.stops_on_mixed_batch(launch) and not launch.is_half:
        concerns.append(_MIXED_BATCHES)
    return concerns


def reason_not_to_cache(launch: Launch) -> Concern | None:
    """Why an engine that may start must serve without the cache."""
    if launch.role == Role.CONSUMER and (effect := _broken_phase(launch)):
        problem = f"a hit leaves tokens to prefill, which is not safe here. {effect.what}."
        return Concern(effect.name, problem, "Use the connector on the prefill engine alone.")
    if releases.misplaces_drafts(launch.vllm_config) and not launch.is_half:
        return _MISPLACED_DRAFTS
    if fault := prefills.fault_after_hit(launch):
        problem = f"after a hit, {fault.what}. A hit in vLLM's own prefix cache does the same."
        return Concern(fault.name, problem, f"{fault.cure}.")
    return None


def min_computed_tokens(launch: Launch) -> int:
    """How many of a prompt's tokens a hit must leave for the engine to compute.

    vllm-ascend treats a step of one token as a decode, which some effects break on a prefill half.
    0.9.2rc1's torchair mode cannot run a decode in the same batch as another request's prefill.
    """
    return 2 if _broken_phase(launch) or prefills.cannot_mix_phases(launch) else 1


def _broken_phase(launch: Launch) -> Effect | None:
    """If the engine is a half, an effect that breaks the phase which this engine never runs."""
    return next(_effects(launch, Harm.WRONG), None) if launch.is_half else None


def key_names(launch: Launch, saves: bool) -> list[str]:
    """The names of the effects that change this engine's KV, which go into its keys.

    A decode engine that saves nothing is meant to load what a prefill engine saved. So it gets the
    names that it would have as a kv_producer.
    """
    if launch.role == Role.CONSUMER and not saves:
        launch = launch.with_role(Role.PRODUCER)
    return sorted(effect.name for effect in _effects(launch, *Harm) if effect.changes_kv)


def _effects(launch: Launch, *harms: Harm) -> Iterator[Effect]:
    return (effect for effect in EFFECTS if effect.harm in harms and effect.applies_to(launch))


def _concern(effect: Effect, launch: Launch) -> Concern:
    problem = f"{NAME} as {launch.role} {effect.harm.value} here. {effect.what}."
    cure = _cure(effect, launch)
    if launch.has_transfer_connector and launch.role == Role.BOTH:
        cure += " In a prefill/decode deployment, give every connector the transfer's role."
    elif launch.role == Role.PRODUCER and effect.roles != ANY_ROLE and effect.harm in _SERIOUS:
        cure += " If this engine only prefills, set prefill_only."
    return Concern(effect.name, problem, cure)


def _cure(effect: Effect, launch: Launch) -> str:
    """The effect's own cure, and a role that avoids the effect without causing a serious one."""
    cures = [f"{effect.cure}."] if effect.cure else []
    others = [launch.with_role(role) for role in (Role.PRODUCER, Role.BOTH)]
    drawbacks = {
        other.role: list(_effects(other, *_SERIOUS))
        for other in others
        if not effect.applies_to(other)
    }
    if role := next((role for role, worse in drawbacks.items() if not worse), None):
        cures.append(f'{"Or set" if cures else "Set"} "kv_role" to "{role}".')
    elif not cures:
        cures += (
            f"{role} avoids this, but {worse[0].harm.value} ({worse[0].name})."
            for role, worse in drawbacks.items()
        )
    return " ".join(cures) or "No role avoids this."
