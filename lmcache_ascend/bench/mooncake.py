"""Runs mooncake_hosts.py in a network of its own, since Mooncake listens on every interface."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator

from lmcache_ascend.bench.results import Invalid, Result
from lmcache_ascend.testing.mooncake import find_master, search_paths

_OWN_NETWORK = "unshare", "--map-root-user", "--net"
_PROGRAM = """
import sys
import mooncake.store  # before the rig puts a stand-in in its place
from lmcache_ascend.testing import simulation
if not simulation.has_real_torch_npu():
    simulation.activate()
from lmcache_ascend.bench import mooncake_hosts
mooncake_hosts.main(*sys.argv[1:])
"""


def mooncake(quick: bool) -> Iterator[Result | str]:
    """Gives no rows where Mooncake is not installed, or where namespaces cannot be made."""
    has_tools = find_master() and all(map(shutil.which, ("unshare", "nsenter", "ip", "tc")))
    if not has_tools or subprocess.run([*_OWN_NETWORK, "true"], capture_output=True).returncode:
        print("left out: it needs Mooncake, iproute2 and user namespaces", end="", file=sys.stderr)
        return
    with tempfile.NamedTemporaryFile("r", prefix="bench-") as rows:
        command = [*_OWN_NETWORK, sys.executable, "-c", _PROGRAM, rows.name, *["quick"] * quick]
        status = subprocess.run(command, env=os.environ | search_paths()).returncode
        yield from (Result(**json.loads(row)) for row in rows)
    if status:
        raise Invalid(f"its process ended with {status}")
