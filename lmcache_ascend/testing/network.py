"""Several hosts on one machine: network namespaces on one switch, with links that can be cut.

It needs iproute2 and util-linux. The caller must be root in a new network namespace, as under
`unshare --map-root-user --net`, and is itself on the switch at `SWITCH_ADDRESS`.
"""

import contextlib
import socket
import subprocess

_SUBNET = "192.0.2"  # reserved for documentation
SWITCH_ADDRESS = f"{_SUBNET}.1"

_SWITCH = "switch"


class Host:
    """`enter`, put before a command, runs it on this host."""

    def __init__(self, number: int) -> None:
        self.address, self._port = f"{_SUBNET}.{number}", f"port{number}"
        # It holds the namespace, and ends with this process, which has the other end of its input.
        holder = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        self._holder = subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout and self._holder.stdout.readline(), "no namespace was made"
        self.enter = ["nsenter", f"--net=/proc/{self._holder.pid}/ns/net"]
        _run(f"ip link add name {self._port} type veth peer name eth0 netns {self._holder.pid}")
        _run(f"ip link set {self._port} up master {_SWITCH}")
        for change in "link set lo up", "link set eth0 up", f"addr add {self.address}/24 dev eth0":
            _run(f"ip {change}", self.enter)

    def cut(self) -> None:
        """Drops every packet to and from this host. Neither end is told."""
        _run(f"ip link set {self._port} nomaster")

    def mend(self) -> None:
        _run(f"ip link set {self._port} master {_SWITCH}")

    def pace(self, sends: float | None = None, receives: float | None = None) -> None:
        """Limits the link to these rates, in bytes a second."""
        for rate, device, enter in (sends, "eth0", self.enter), (receives, self._port, []):
            queue = f"tbf rate {int(rate)}bps burst 4mb limit 64mb" if rate else "pfifo"
            _run(f"tc qdisc replace dev {device} root {queue}", enter)

    def close(self) -> None:
        _run(f"ip link delete {self._port}")
        self._holder.communicate()


class Network:
    def __init__(self) -> None:
        with open("/proc/self/net/route") as routes:
            if len(routes.readlines()) > 1 or _SWITCH in dict(socket.if_nameindex()).values():
                raise RuntimeError("this network is in use: run under `unshare -r --net`")
        self._count, self._hosts = 1, contextlib.ExitStack()
        _run("ip link set lo up")
        # With no address of its own, a bridge would change it whenever a port comes or goes.
        _run(f"ip link add name {_SWITCH} address 02:00:00:00:00:01 up type bridge")
        _run(f"ip addr add {SWITCH_ADDRESS}/24 dev {_SWITCH}")

    def add_host(self) -> Host:
        self._count += 1
        return self._hosts.enter_context(contextlib.closing(Host(self._count)))

    def close(self) -> None:
        self._hosts.close()
        _run(f"ip link delete {_SWITCH}")


def _run(command: str, enter: list[str] | None = None) -> None:
    subprocess.run([*(enter or ()), *command.split()], check=True)
