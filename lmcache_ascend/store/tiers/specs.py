"""From the settings to the lower tiers that they ask for. Light to import."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from lmcache_ascend.config import Settings
from lmcache_ascend.store.tiers.urls import Spec, translate

if TYPE_CHECKING:
    from lmcache_ascend.store.tiers.tier import Backend

_SECRET_KEY = re.compile("pass|secret|token|credential|access_key|api_key", re.IGNORECASE)
_PLACE_KEYS = ("startup_nodes", "s3_endpoint", "s3_path", "master_server_addr", "base_path")


def make_backends(settings: Settings) -> list["Backend"]:
    """Fastest first. None has touched its disk or server yet."""
    from lmcache_ascend.store.tiers.disk import Disk
    from lmcache_ascend.store.tiers.remote import Remote

    backends: list[Backend] = []
    if path := _disk_path(settings):
        backends.append(Disk(path, int(settings.max_local_disk_size * 2**30)))
    # A batch gets longer than a lookup waits, since saves and late reads are still of use.
    seconds = max(5.0, 2 * settings.tier_timeout)
    return backends + [Remote(spec, seconds) for spec in _remote_specs(settings)]


def describe_tiers(settings: Settings) -> tuple[str, ...]:
    """In words, with no secret."""
    path = _disk_path(settings)
    disk = [f"{settings.max_local_disk_size:g} GiB of disk in {path}"] if path else []
    return (*disk, *map(describe, _remote_specs(settings)))


def tier_notes(settings: Settings) -> list[str]:
    if settings.remote_url and (unused := translate(settings.remote_url, settings.extra_config)[1]):
        return [f"the remote tier ignores these options: {', '.join(map(ascii, unused))}"]
    return []


def describe(spec: Spec) -> str:
    place = "/".join(str(spec[key]) for key in _PLACE_KEYS if spec.get(key))
    return _hide_userinfo(f"{spec.get('type')} at {place}" if place else str(spec.get("type")))


def hide_secrets(text: str, spec: Spec) -> str:
    for secret in sorted(_secrets(spec), key=len, reverse=True):
        text = text.replace(secret, "***")
    return _hide_userinfo(text)


def _hide_userinfo(text: str) -> str:
    return re.sub(r"[^/\s]*:[^/\s]*@", "***@", text)


def _disk_path(settings: Settings) -> str | None:
    if settings.local_disk and settings.max_local_disk_size > 0:
        return os.path.abspath(settings.local_disk)
    return None


def _remote_specs(settings: Settings) -> list[Spec]:
    url, options = settings.remote_url, settings.extra_config
    return [*([translate(url, options)[0]] if url else []), *settings.l2_adapters]


def _secrets(spec: Mapping[str, Any]) -> Iterator[str]:
    for key, value in spec.items():
        if isinstance(value, Mapping):
            yield from _secrets(value)
        elif value and _SECRET_KEY.search(str(key)):
            yield str(value)
