"""Makes `Settings` from the launch line, which beats the environment, which beats the file."""

import contextlib
import dataclasses
import os
import typing
from collections.abc import Collection, Mapping
from typing import Any

from pydantic import TypeAdapter
from pydantic.fields import FieldInfo

from lmcache_ascend.config import ascend_store, foreign, mooncake, remote_url, sources
from lmcache_ascend.config.classes import POLICIES
from lmcache_ascend.config.secrets import quoted
from lmcache_ascend.config.settings import FIELDS, MAY_HOLD_SECRETS, Settings, SettingsError
from lmcache_ascend.config.sources import Entry
from lmcache_ascend.config.tiers import tier_specs

_STAGING_GIB = 1.0


def load_settings(
    extra_config: Mapping[str, Any] | None = None, environ: Mapping[str, str] | None = None
) -> Settings:
    """Reads vLLM's `kv_connector_extra_config`, the `LMCACHE_*` variables and the YAML file.

    Raises SettingsError for a wrong value. It logs nothing, since every process of an engine calls
    it: one of them should log `Settings.notes`.
    """
    given: dict[str, Any] = {}
    origins: dict[str, str] = {}
    others: dict[str, Entry] = {}
    environ = os.environ if environ is None else environ
    for name, entry in _read(extra_config or {}, environ):
        if name not in FIELDS or _is_anothers_policy(entry):
            others[name] = entry
        elif not _is_blank(name, entry):
            given[name] = _parse(name, entry)
            origins[name] = entry.key if entry.source == sources.ENVIRONMENT else entry.source
    foreign.refuse_prefill_decode(others)
    settings = Settings(**given, sources=origins, notes=foreign.notes(others))
    settings = _reconcile(_with_mooncake_file(settings, environ))
    try:
        POLICIES.path_of(settings.eviction_policy)
        tier_specs(settings)
    except ValueError as error:
        raise SettingsError(f"{error}.") from None
    return settings


def pick_settings(names: Collection[str], extra_config: Mapping[str, Any]) -> Settings:
    """Reads only these settings, where LMCache reads the others. Raises SettingsError."""
    entries = _read(extra_config, os.environ)
    given = {name: entry for name, entry in entries if name in names and not _is_blank(name, entry)}
    values: dict[str, Any] = {name: _parse(name, entry) for name, entry in given.items()}
    return Settings(**values, sources={name: entry.source for name, entry in given.items()})


def pick_tier_settings() -> Settings:
    """Reads only where the lower tiers are. Raises SettingsError."""
    settings = pick_settings(
        ("local_disk", "remote_url", "extra_config", "l2_adapters", "tiers"), {}
    )
    if (settings.remote_url or "").partition("://")[0] in remote_url.UNSUPPORTED_SCHEMES:
        return dataclasses.replace(settings, remote_url=None)
    settings = _with_mooncake_file(settings, os.environ)
    if settings.remote_url:
        _unused_remote_options(settings.remote_url, settings)  # raises for a wrong one
    return settings


def _read(extra_config: Mapping[str, Any], environ: Mapping[str, str]) -> list[tuple[str, Entry]]:
    """Each entry with a name that it sets, weakest first. Our keys beat AscendStore's."""
    entries = sources.read(extra_config, environ)
    named = [(name, entry) for entry in entries for name in ascend_store.settings_named_by(entry)]

    def strength(pair: tuple[str, Entry]) -> tuple[bool, bool]:
        name, entry = pair
        return entry.source == sources.LAUNCH_LINE, name == entry.name

    return sorted(named, key=strength)


def _with_mooncake_file(settings: Settings, environ: Mapping[str, str]) -> Settings:
    """Adds the file's options to `extra_config`, so that a store gets them with no need of it."""
    if not (path := sources.path_in(environ, mooncake.FILE_VARIABLE)):
        return settings
    if not (settings.remote_url or "").startswith("mooncakestore:"):
        note = f"Ignoring {mooncake.FILE_VARIABLE}, since remote_url is not mooncakestore://."
        return dataclasses.replace(settings, notes=(*settings.notes, note))
    in_file = sources.read_json(mooncake.FILE_VARIABLE, path)
    layers = in_file, mooncake.overrides(environ), settings.extra_config or {}
    options = {k: v for layer in layers for k, v in mooncake.with_one_name_each(layer).items()}
    origins = filter(None, [settings.sources.get("extra_config"), path])
    origin = {"extra_config": " and ".join(origins)}
    return dataclasses.replace(
        settings, extra_config=options, sources={**settings.sources, **origin}
    )


def _is_anothers_policy(entry: Entry) -> bool:
    """OffloadingConnector has this key too, and a launch line may still hold its "arc"."""
    if entry.name != "eviction_policy" or "ascend" in entry.key.lower():
        return False
    choice = str(entry.value or "").strip().lower()
    return bool(choice) and "." not in choice and choice not in POLICIES.built_in


def _is_blank(name: str, entry: Entry) -> bool:
    if entry.value is None:  # a null switches an optional setting off
        return FIELDS[name].default is not None
    return isinstance(entry.value, str) and not entry.value.strip()


def _parse(name: str, entry: Entry) -> object:
    value = entry.value
    annotation: Any = FIELDS[name].type
    if FIELDS[name].default is None:
        is_word = isinstance(value, str | bool | None)
        if is_word and str(value).strip().lower() in ("none", "null", "false"):
            return None
        annotation, _ = typing.get_args(annotation)  # without its `| None`
    # pydantic's error quotes the value, which may be a secret, so it must not reach a traceback.
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        return TypeAdapter(annotation).validate_python(value)
    if isinstance(value, Mapping | list | tuple):
        shown = "a mapping" if isinstance(value, Mapping) else "a list"
    elif name in MAY_HOLD_SECRETS:
        scheme, separator, _ = str(value).partition("://")
        shown = quoted(f"{scheme}://***") if separator and scheme.isalnum() else "not valid"
    else:
        shown = quoted(value)
    allowed = FieldInfo.from_annotation(annotation).description
    raise SettingsError(f"{entry.key} in {entry.source} is {shown}. It must be {allowed}.")


def _reconcile(settings: Settings) -> Settings:
    """Adds a note for settings that do not go together, and changes those that cannot be used."""

    def note(text: str, **changes: Any) -> None:
        nonlocal settings
        settings = dataclasses.replace(settings, notes=(*settings.notes, text), **changes)

    if settings.max_local_cpu_size == 0:
        note(
            f"max_local_cpu_size is 0, so nothing is kept in host memory, and {_STAGING_GIB:g} GiB "
            "per worker is used to stage chunks for lower tiers.",
            max_local_cpu_size=_STAGING_GIB,
            local_cpu=False,
        )

    if settings.max_local_disk_size and not settings.local_disk:
        note("max_local_disk_size has no effect until local_disk names a directory.")
    elif settings.local_disk and not settings.max_local_disk_size:
        note("local_disk is not used until max_local_disk_size is above 0.", local_disk=None)

    scheme = (settings.remote_url or "").partition("://")[0]
    if scheme in remote_url.UNSUPPORTED_SCHEMES:
        instead = "valkey://, redis://, s3://, fs:// or l2_adapters"
        source = settings.sources["remote_url"]
        text = f"Ignoring remote_url ({source}): {scheme}:// is not supported. Use {instead}."
        note(text, remote_url=None)
    if settings.remote_url:
        if unused := _unused_remote_options(settings.remote_url, settings):
            note(f"The remote tier ignores these options: {', '.join(map(quoted, unused))}.")
    elif settings.extra_config:
        keys = ", ".join(map(quoted, settings.extra_config))
        note(f"Ignoring {keys} in extra_config, which only holds options for remote_url.")

    if not (settings.local_cpu or settings.has_lower_tier):
        note("local_cpu is off and there is no lower tier, so nothing will be cached.")
    return settings


def _unused_remote_options(url: str, settings: Settings) -> list[str]:
    try:
        return remote_url.translate(url, settings.extra_config)[1]
    except remote_url.BadOption as error:
        given = [key for key in ("remote_url", "extra_config") if key in settings.sources]
        where = " or ".join(f"{key} ({settings.sources[key]})" for key in given)
        raise SettingsError(f"In {where}, {error}.") from None
