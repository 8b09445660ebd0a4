"""Keeps vLLM and torch.distributed off every network interface but loopback."""

import os
import socket
from multiprocessing import reduction
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist

from lmcache_ascend.testing.fake.imports import after_import

_HOST = "127.0.0.1"
_listeners: dict[int, socket.socket] = {}  # by port


def install() -> None:
    os.environ.setdefault("VLLM_HOST_IP", _HOST)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    after_import("vllm.utils.network_utils", _probe_ports_on_loopback)
    for module in ("torch.distributed.rendezvous", "vllm.distributed.utils"):
        after_import(module, lambda found: setattr(found, "TCPStore", _tcp_store))


class _LoopbackSocket(socket.socket):
    def bind(self, address: Any) -> None:
        super().bind((_HOST, address[1]) if address[0] == "" else address)


def _probe_ports_on_loopback(network_utils: Any) -> None:
    # multiprocessing can pickle a socket only if its exact type is registered.
    reduction.register(_LoopbackSocket, reduction._reduce_socket)  # type: ignore[attr-defined]
    network_utils.socket = SimpleNamespace(**vars(socket) | {"socket": _LoopbackSocket})


def _tcp_store(host_name: str, port: int, is_master: bool = False, **options: Any) -> Any:
    """Gives a TCPStore a loopback socket. Without one it would listen on every interface."""
    if is_master and options.get("master_listen_fd") is None:
        listener = _listener(port)
        port, options["master_listen_fd"] = listener.getsockname()[1], listener.dup().detach()
    return dist.TCPStore(host_name, port, is_master=is_master, **options)


def _listener(port: int) -> socket.socket:
    """TCPStores on one port share one server. Port 0 asks for a new one each time."""
    if port in _listeners:
        return _listeners[port]
    listener = socket.create_server((_HOST, port))
    _listeners[listener.getsockname()[1]] = listener
    return listener
