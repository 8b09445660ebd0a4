"""The names under which users of LMCache and of AscendStore give Mooncake's options."""

from collections.abc import Mapping
from typing import Any

FILE_VARIABLE = "MOONCAKE_CONFIG_PATH"
NO_METADATA_SERVER = "P2PHANDSHAKE"

_PREFIX = "mooncake_"
_SYNONYMS = {"master_server_addr": "master_server_address", "rdma_devices": "device_name"}
_OVERRIDES = {
    "MOONCAKE_MASTER": "master_server_address",
    "MOONCAKE_GLOBAL_SEGMENT_SIZE": "global_segment_size",
}


def with_one_name_each(options: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out the blank ones. As in LMCache, a name with its prefix beats one without."""
    names = sorted(options, key=lambda name: name.startswith(_PREFIX))
    given = ((name.removeprefix(_PREFIX), options[name]) for name in names)
    return {_SYNONYMS.get(name, name): value for name, value in given if value not in (None, "")}


def overrides(environ: Mapping[str, str]) -> dict[str, str]:
    """The options whose variables beat the file, as in AscendStore."""
    return {name: environ[variable] for variable, name in _OVERRIDES.items() if variable in environ}
