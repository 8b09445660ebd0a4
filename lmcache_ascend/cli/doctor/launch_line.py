"""Checks that --kv-transfer-config names a connector that we serve, in a role that vLLM knows."""

import json
from collections.abc import Iterator

from lmcache_ascend.cli.doctor.findings import Finding, info, problem, warning
from lmcache_ascend.cli.doctor.options import TransferConfig
from lmcache_ascend.config import SettingsError
from lmcache_ascend.core.labels import Role
from lmcache_ascend.integration.vllm import names

_NAME_CURE = f'Set "kv_connector" to "{names.NAME}".'


def parse(text: str | None) -> TransferConfig:
    """Reads the flag's JSON. Raises SettingsError unless it has the shape that `check` needs."""
    try:
        config: TransferConfig = json.loads(text or "{}")
        extra_config(config)
    except (ValueError, TypeError, AttributeError):
        raise SettingsError(
            "--kv-transfer-config is not the JSON object that vLLM takes."
        ) from None
    return config


def extra_config(config: TransferConfig) -> dict[str, object]:
    """Our connector's settings, also where it is a MultiConnector's child."""
    return dict((_ours(config) or config).get("kv_connector_extra_config") or {})


def uses_host_store(config: TransferConfig) -> bool:
    """False if LMCache's own engine or server holds the cache, and so reads the settings."""
    name = (_ours(config) or config).get("kv_connector")
    return name not in (names.ENGINE_NAME, *names.STOCK_NAMES)


def check(config: TransferConfig) -> Iterator[Finding]:
    if not config:
        yield info("kv_connector", "not checked without --kv-transfer-config")
    elif "kv_connector" not in config:
        yield warning("kv_connector", "none is named, so only the settings were read", _NAME_CURE)
        if "kv_role" in config:
            yield from _check_roles(config)
    else:
        ours = _ours(config) if config["kv_connector"] == "MultiConnector" else None
        yield from _check_name(ours or config)
        yield from _check_roles(config)


def _children(config: TransferConfig) -> list[TransferConfig]:
    return list((config.get("kv_connector_extra_config") or {}).get("connectors", ()))


def _ours(config: TransferConfig) -> TransferConfig | None:
    """The child that is the default connector, or else the first that has LMCache in its name."""
    named = [c for c in _children(config) if c.get("kv_connector", "").startswith("LMCache")]
    return min(
        named, key=lambda c: names.CLASSES.get(c["kv_connector"]) != names.NAME, default=None
    )


def _check_name(config: TransferConfig) -> Iterator[Finding]:
    """Leaves it to the probe of vLLM whether a stock name, or an alias with a path, can work."""
    name, module = config["kv_connector"], config.get("kv_connector_module_path")
    is_class_name = name in (names.NAME, names.ENGINE_NAME)
    if name == "MultiConnector":
        yield problem("kv_connector", "none of MultiConnector's children is ours", _NAME_CURE)
    elif name not in (*names.CLASSES, *names.STOCK_NAMES):
        yield problem("kv_connector", f"{name!r} is not this connector", _NAME_CURE)
    elif names.users_module(config) or (is_class_name and module not in (None, names.MODULE)):
        cure = 'Leave "kv_connector_module_path" out.'
        yield problem("kv_connector", f"{module!r} is not this connector's module", cure)
    elif name in names.STOCK_ENGINE_NAMES:
        yield info("kv_connector", f"{name}, which on an NPU stands for {names.ENGINE_NAME}")
    else:
        yield info("kv_connector", name)


def _check_roles(config: TransferConfig) -> Iterator[Finding]:
    roles = [each.get("kv_role") for each in (config, *_children(config))]
    if wrong := [role for role in roles if role not in tuple(Role)]:
        detail = "none is given" if wrong[0] is None else f"{wrong[0]!r} is not a role"
        yield problem("kv_role", detail, f'Set "kv_role" to one of {", ".join(Role)}.')
    elif len(set(roles)) > 1:
        detail = "MultiConnector's roles differ, and releases disagree on which of them counts"
        yield warning("kv_role", detail, "Give them all the same role.")
    else:
        yield info("kv_role", roles[0])
