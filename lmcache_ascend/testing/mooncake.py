"""For tests and the benchmark: where Mooncake is, what its master says, and a host that lends."""

import http.client
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from lmcache_ascend.testing.network import Host

_INSTALLED = Path(sys.prefix, "servers")  # by scripts/install-test-servers.sh
_LEND = """
import sys
from mooncake.store import MooncakeDistributedStore
address, size, master = sys.argv[1:]
client = MooncakeDistributedStore()
print(client.setup(address, "P2PHANDSHAKE", int(size), 0, "tcp", "", master), flush=True)
sys.stdin.read()
"""


def search_paths() -> dict[str, str]:
    """The variables with which a new process finds the Mooncake that was installed for tests."""
    return {
        variable: os.pathsep.join(filter(None, (os.environ.get(variable), str(_INSTALLED / name))))
        for variable, name in (("PYTHONPATH", "python"), ("LD_LIBRARY_PATH", "rdma"))
    }


def find_master() -> str | None:
    folders = os.pathsep.join([str(_INSTALLED / "python/mooncake"), os.environ.get("PATH", "")])
    return shutil.which("mooncake_master", path=folders)


class MasterView:
    """Reads a master's HTTP port."""

    def __init__(self, host: str, port: int) -> None:
        self._address = host, port

    def keys(self) -> list[str]:
        return self._get("/get_all_keys").split()

    def metric(self, name: str) -> float:
        """0 for one that the master has not begun to count."""
        lines = (line.rpartition(" ") for line in self._get("/metrics").splitlines())
        return next((float(value) for key, _, value in lines if key == f"master_{name}"), 0.0)

    def lent_bytes(self) -> int:
        return int(self.metric("total_capacity_bytes"))

    def _get(self, path: str) -> str:
        with closing(http.client.HTTPConnection(*self._address, timeout=60)) as connection:
            connection.request("GET", path)
            return connection.getresponse().read().decode()


@contextmanager
def lending(host: Host, master: str, nbytes: int) -> Iterator[subprocess.Popen[bytes]]:
    """Runs Mooncake's own client on this host. It only lends memory, and is killed at the end."""
    command = [*host.enter, sys.executable, "-c", _LEND, host.address, str(nbytes), master]
    env = {**os.environ, **search_paths(), "MC_FORCE_TCP": "1"}
    pipe, quiet = subprocess.PIPE, subprocess.DEVNULL
    with subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, stderr=quiet) as lender:
        try:
            if not lender.stdout or lender.stdout.readline().strip() != b"0":
                raise RuntimeError("Mooncake's client did not start")
            yield lender
        finally:
            lender.kill()
