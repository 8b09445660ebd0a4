"""Which store `status` and `clear` are meant for. They read no setting that they do not need."""

import argparse
import dataclasses
from pathlib import Path

from lmcache_ascend.client.address import Address
from lmcache_ascend.config import Settings
from lmcache_ascend.config.load import pick_settings


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--store",
        metavar="NAME",
        help="the store's name, or the path of its directory (default: LMCACHE_ASCEND_STORE)",
    )


def settings_for(store: str | None) -> Settings:
    """Only the store's address is set. Raises SettingsError."""
    if store is None:
        return pick_settings(("store", "store_dir"), {})
    if "/" in store:
        directory = Path(store).expanduser().absolute()
        return Settings(store=directory.name, store_dir=str(directory.parent))
    return dataclasses.replace(pick_settings(("store_dir",), {}), store=store)


def other_stores(settings: Settings) -> list[str]:
    """The names of the stores whose sockets lie beside this one's directory."""
    directory = Address.of(settings).directory
    beside = {path.parent.name for path in directory.parent.glob("*/v*.sock")}
    return sorted(beside - {directory.name})


def no_store(settings: Settings) -> str:
    """The message for when no store answers at the settings' address."""
    address = Address.of(settings)
    if address.other_versions():
        return f"the store in {address.directory} is another release's: ask with that release"
    if names := other_stores(settings):
        return f"no store runs in {address.directory}. Try --store {' or '.join(names)}"
    return (
        f"no store runs in {address.directory}. If an engine runs, its log says why it has none; "
        "or it has another user, LMCACHE_ASCEND_STORE or LMCACHE_ASCEND_STORE_DIR"
    )
