"""The probe of the host store: its socket directory, its storage code and the tiers."""

import importlib
from collections.abc import Iterator

from lmcache_ascend.cli.doctor.findings import Finding, describe, info, problem
from lmcache_ascend.cli.doctor.options import Options
from lmcache_ascend.config import Settings
from lmcache_ascend.install import LMCACHE_PIP_ARGUMENTS, lmcache_problem, pip_command

CURE = "Install any module that is named as missing, or else run: " + pip_command(
    "--force-reinstall", *LMCACHE_PIP_ARGUMENTS
)


def check(settings: Settings, options: Options) -> Iterator[Finding]:
    from lmcache_ascend.client.address import Address
    from lmcache_ascend.store.process.environment import prepare_for_lmcache

    try:
        address = Address.of(settings)
        address.create()
        state = "a store is running" if address.connect() else "an engine will start the store"
        yield info("socket directory", f"{address.directory}: {address.note or state}")
    except OSError as error:
        cure = "Set LMCACHE_ASCEND_STORE_DIR to a directory that this user can write."
        yield problem("socket directory", describe(error), cure)
    if lmcache_problem():
        yield info("storage manager", "not tried, without the right lmcache")
        return
    try:
        prepare_for_lmcache()
        from lmcache_ascend.store.allocator import Allocator
        from lmcache_ascend.store.process.pool import SharedPool

        Allocator(SharedPool(4 << 20))
        importlib.import_module("lmcache_ascend.store.tiers.remote.adapter")
    except Exception as error:
        yield problem("storage manager", f"it does not start: {describe(error)}", CURE)
        return
    yield info("storage manager", "starts")
    from lmcache_ascend.cli.doctor import tiers

    yield from tiers.check(settings, options.tries_tiers)
