"""Merges the sources. The launch line beats the environment, which beats the file."""

import dataclasses
import difflib
import os
from collections.abc import Iterator, Mapping
from typing import Any

from lmcache_ascend.config import foreign, remote_url, sources
from lmcache_ascend.config.secrets import redact
from lmcache_ascend.config.settings import KNOWN, Settings, SettingsError
from lmcache_ascend.config.sources import Entry
from lmcache_ascend.config.values import OTHER_SCHEMES

_STAGING_GIB = 1.0
_MAX_QUOTED = 80


def load_settings(
    extra_config: Mapping[str, Any] | None = None, environ: Mapping[str, str] | None = None
) -> Settings:
    """Logs nothing, since every process of an engine calls it: see `Settings.notes`."""
    environ = os.environ if environ is None else environ
    entries = [
        *sources.from_file(environ),
        *sources.from_environment(environ),
        *sources.from_launch_line(extra_config or {}),
    ]
    given: dict[str, Any] = {}
    origins: dict[str, str] = {}
    others: dict[str, Entry] = {}
    for entry in entries:
        if entry.name not in KNOWN:
            others[entry.name] = entry
        elif not _is_blank(entry):
            given[entry.name] = _parse(entry)
            origins[entry.name] = entry.key if entry.source == sources.ENVIRONMENT else entry.source
    _refuse_prefill_decode(others)
    notes = [*_unsupported(others), *_unknown(others)]
    settings = Settings(**given, sources=origins)
    for check in (_check_pool, _check_disk, _check_remote, _check_tiers):
        for note, changes in check(settings):
            notes.append(note)
            settings = dataclasses.replace(settings, **changes)
    return dataclasses.replace(settings, notes=tuple(notes))


def _is_blank(entry: Entry) -> bool:
    if entry.value is None:
        return not KNOWN[entry.name].kind.optional
    return isinstance(entry.value, str) and not entry.value.strip()


def _parse(entry: Entry) -> Any:
    kind, value = KNOWN[entry.name].kind, entry.value
    is_word = isinstance(value, str | bool | None)
    if kind.optional and is_word and str(value).strip().lower() in ("none", "null", "false"):
        return None
    try:
        return kind.parse(value)
    except ValueError:
        pass  # raised outside the handler, so that no traceback shows a secret
    if isinstance(value, Mapping | list | tuple):
        shown = "a mapping" if isinstance(value, Mapping) else "a list"
    elif kind.secret:
        scheme, separator, _ = str(value).partition("://")
        shown = _quoted(f"{scheme}://***") if separator and scheme.isalnum() else "not valid"
    else:
        shown = _quoted(value)
    raise SettingsError(f"{entry.key} in {entry.source} is {shown}. It must be {kind.allowed}.")


def _quoted(value: object) -> str:
    text = redact(str(value))
    return repr(text if len(text) <= _MAX_QUOTED else f"{text[:_MAX_QUOTED]}...")


def _refuse_prefill_decode(others: Mapping[str, Entry]) -> None:
    for name in foreign.PREFILL_DECODE_SWITCHES:
        entry = others.get(name)
        if entry and foreign.asks_for_something(name, entry.value):
            role = others.get("pd_role") or others.get("nixl_role")
            line = foreign.prefill_decode_launch_line(bool(role and role.value == "receiver"))
            raise SettingsError(
                f"{entry.key} in {entry.source} is not supported: prefill and decode engines meet "
                "in a remote tier, or through a transfer connector under MultiConnector. Remove "
                "it, and launch the prefill engine as kv_producer and the decode engine as "
                f"kv_consumer:\n{line}"
            )


def _unsupported(others: Mapping[str, Entry]) -> Iterator[str]:
    """One line for each feature, however many of its keys are set."""
    by_advice: dict[str, list[Entry]] = {}
    for name, entry in others.items():
        if (advice := foreign.advice(name)) and foreign.asks_for_something(name, entry.value):
            by_advice.setdefault(advice, []).append(entry)
    for advice, entries in by_advice.items():
        keys = ", ".join(_quoted(entry.key) for entry in entries)
        yield f"Ignoring {keys} ({entries[0].source}): not supported. {advice}."


def _unknown(others: Mapping[str, Entry]) -> Iterator[str]:
    for name, entry in others.items():
        is_variable = entry.source == sources.ENVIRONMENT
        # Without our prefix, a key on the launch line may be meant for anybody.
        is_shared = entry.source == sources.LAUNCH_LINE and not entry.key.startswith("lmcache")
        if (
            foreign.advice(name)
            or (is_variable and foreign.is_others_variable(name))
            or (is_shared and foreign.is_others_launch_key(name))
        ):
            continue
        candidates = [*KNOWN, *foreign.names(), *(["config_file"] if is_variable else [])]
        close = difflib.get_close_matches(
            name[:_MAX_QUOTED], candidates, 1, 0.8 if is_shared else 0.7
        )
        note = f"Ignoring {_quoted(entry.key)} ({entry.source}): there is no such setting."
        if close and is_variable:
            meant = KNOWN[close[0]].variable if close[0] in KNOWN else f"LMCACHE_{close[0].upper()}"
            yield f"{note} Did you mean {meant}?"
        elif close:
            yield f"{note} Did you mean {close[0]}?"
        elif not is_shared:
            yield note


# Each check gives notes on settings that do not go together, with the values to use instead.
Findings = Iterator[tuple[str, dict[str, Any]]]


def _check_pool(settings: Settings) -> Findings:
    if settings.max_local_cpu_size == 0:
        note = (
            f"max_local_cpu_size is 0, so nothing is kept in host memory, and {_STAGING_GIB:g} GiB "
            "per worker is used to stage chunks for lower tiers."
        )
        yield note, {"max_local_cpu_size": _STAGING_GIB, "local_cpu": False}


def _check_disk(settings: Settings) -> Findings:
    if settings.local_disk is None:
        if settings.max_local_disk_size:
            yield "max_local_disk_size has no effect until local_disk names a directory.", {}
    elif not settings.max_local_disk_size:
        yield "local_disk is not used until max_local_disk_size is above 0.", {"local_disk": None}
    elif "," in settings.local_disk:
        first = settings.local_disk.partition(",")[0]
        note = f"Only the first directory of local_disk is used, {first}. Stripe disks to use more."
        yield note, {"local_disk": first}


def _check_remote(settings: Settings) -> Findings:
    scheme = (settings.remote_url or "").partition("://")[0]
    if scheme in OTHER_SCHEMES:
        instead = "local_disk" if scheme == "fs" else "valkey://, redis://, s3:// or l2_adapters"
        source = settings.sources["remote_url"]
        note = f"Ignoring remote_url ({source}): {scheme}:// is not supported. Use {instead}."
        yield note, {"remote_url": None}
    elif settings.remote_url:
        try:
            _, unused = remote_url.translate(settings.remote_url, settings.extra_config)
        except remote_url.BadOption as error:
            given = [key for key in ("remote_url", "extra_config") if key in settings.sources]
            where = " or ".join(f"{key} ({settings.sources[key]})" for key in given)
            raise SettingsError(f"In {where}, {error}.") from None
        if unused:
            yield f"The remote tier ignores these options: {', '.join(map(_quoted, unused))}.", {}
    if settings.extra_config and (not settings.remote_url or scheme in OTHER_SCHEMES):
        keys = ", ".join(map(_quoted, settings.extra_config))
        yield f"Ignoring {keys} in extra_config, which only holds options for remote_url.", {}


def _check_tiers(settings: Settings) -> Findings:
    if not (
        settings.local_cpu or settings.local_disk or settings.remote_url or settings.l2_adapters
    ):
        yield "local_cpu is off and there is no lower tier, so nothing will be cached.", {}
