"""From the settings to the lower tiers that they ask for. Light to import."""

import os
from typing import TYPE_CHECKING

from lmcache_ascend.config import Settings, hide_secrets
from lmcache_ascend.config.remote_url import Spec, translate

if TYPE_CHECKING:
    from lmcache_ascend.store.tiers.tier import Backend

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


def describe(spec: Spec) -> str:
    place = "/".join(str(spec[key]) for key in _PLACE_KEYS if spec.get(key))
    return hide_secrets(f"{spec.get('type')} at {place}" if place else str(spec.get("type")))


def _disk_path(settings: Settings) -> str | None:
    if settings.local_disk and settings.max_local_disk_size > 0:
        return os.path.abspath(settings.local_disk)
    return None


def _remote_specs(settings: Settings) -> list[Spec]:
    url, options = settings.remote_url, settings.extra_config
    return [*([translate(url, options)[0]] if url else []), *settings.l2_adapters]
