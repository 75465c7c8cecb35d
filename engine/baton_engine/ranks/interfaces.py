"""Finds the network interface that has an address, since NCCL is configured by interface name."""

import ctypes
import ipaddress
import os
import socket
from collections.abc import Iterator, MutableMapping

from baton_config.settings import StartupError

_Address = ipaddress.IPv4Address | ipaddress.IPv6Address


def bind_nccl(own_address: str, environment: MutableMapping[str, str]) -> None:
    """Make NCCL listen on the interface of this address, unless the operator has chosen one.

    Left to itself, NCCL prefers any interface to loopback, and its traffic has no authentication.
    """
    address = ipaddress.ip_address(own_address.partition("%")[0])
    if environment.get("NCCL_SOCKET_IFNAME") or address.is_unspecified:
        return
    for name, other in _interface_addresses():
        if other == address or (other.is_loopback and address.is_loopback):
            environment["NCCL_SOCKET_IFNAME"] = f"={name}"  # without "=", NCCL matches a prefix
            environment.setdefault("NCCL_SOCKET_FAMILY", "AF_INET6" if address.version == 6 else "AF_INET")
            return
    raise StartupError(
        f"No network interface has this rank's address, {address}. Name one in NCCL_SOCKET_IFNAME."
    )


class _IfAddrs(ctypes.Structure):
    """The first fields of C's `struct ifaddrs`."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("flags", ctypes.c_uint),
        ("address", ctypes.c_void_p),
    )


def _interface_addresses() -> Iterator[tuple[str, _Address]]:
    """List each IP address of this Linux host with its interface's name, as NCCL itself finds them."""
    libc, first = ctypes.CDLL(None), ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(first)):
        return
    try:
        pointer = first.value
        while pointer:
            entry = _IfAddrs.from_address(pointer)
            family = ctypes.c_ushort.from_address(entry.address).value if entry.address else None
            if family in (socket.AF_INET, socket.AF_INET6):
                offset, size = (4, 4) if family == socket.AF_INET else (8, 16)  # in `sockaddr_in` and its kin
                packed = ctypes.string_at(entry.address + offset, size)
                yield os.fsdecode(entry.name), ipaddress.ip_address(packed)
            pointer = entry.next
    finally:
        libc.freeifaddrs(first)
