"""Addresses, and what answers at them."""

import contextlib
import ipaddress
import os
import re
import socket
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from tf_embedvar import arguments

# A proxy is for the way out, and a connection of its own never waits out another's back-off.
CHANNEL_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
_ADDRESS = re.compile(r"(\[[0-9a-fA-F:.]+\]|[A-Za-z0-9_.-]{1,253}):([0-9]{1,5})")


def split(owner: str, argument: str, address: Any, least_port: int = 1) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(address) if isinstance(address, str) else None
    # To gRPC, "unix:1" and the like would name something else than a host.
    if not match or not least_port <= int(match[2]) < 2**16 or match[1].startswith("unix"):
        arguments.refuse(owner, argument, "of the form 'host:port'", address)
    return match[1].strip("[]"), int(match[2])


def is_loopback(address: str) -> bool:
    host, _ = split("Cluster", "address", address, least_port=0)
    try:
        found = socket.getaddrinfo(host, None)
    except (socket.gaierror, UnicodeError):
        return False
    return all(_is_loopback_ip(entry[4][0]) for entry in found)


def _is_loopback_ip(text: Any) -> bool:
    ip = ipaddress.ip_address(text)
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback


def free_addresses(count: int, host: str = "127.0.0.1") -> list[str]:
    with contextlib.ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"{host}:{listener.getsockname()[1]}" for listener in held]


def identify(address: str, seconds: float = 5.0) -> bytes | None:
    """Returns what tells this run of a TensorFlow server from any other, if one answers."""
    with grpc.insecure_channel(f"dns:///{address}", CHANNEL_OPTIONS) as channel:
        try:  # The answer lists the devices, each with a number drawn when the process started.
            return channel.unary_unary("/tensorflow.WorkerService/GetStatus")(b"", timeout=seconds)
        except grpc.RpcError:
            return None


def identify_all(addresses: Sequence[str]) -> list[bytes | None]:
    with ThreadPoolExecutor(64) as threads:
        return list(threads.map(identify, addresses))


def confine_if_loopback(address: str) -> bool:
    """Keeps other hosts from this process's TensorFlow server, which listens on every interface."""
    if not is_loopback(address):
        return False
    port, listeners = split("Cluster", "address", address)[1], 0
    for one in _own_sockets(port):
        if one.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
            listeners += 1
            if not one.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16):
                one.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
    if not listeners:
        raise OSError(f"Cannot confine the server at {address}: this process is not listening.")
    for one in _own_sockets(port):  # whoever connected in the moment before
        with contextlib.suppress(OSError):
            if not _is_loopback_ip(one.getpeername()[0]):
                one.shutdown(socket.SHUT_RDWR)
    return True


def _own_sockets(port: int) -> Iterator[socket.socket]:
    for name in os.listdir("/proc/self/fd"):
        try:
            if not os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                continue
            # As non-blocking, so that Python leaves alone the mode that it shares with gRPC.
            kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
            one = socket.socket(type=kind, fileno=os.dup(int(name)))
        except OSError:  # closed meanwhile
            continue
        with one:
            if one.family in (socket.AF_INET, socket.AF_INET6) and one.getsockname()[1] == port:
                yield one
