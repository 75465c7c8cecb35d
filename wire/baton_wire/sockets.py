"""ZeroMQ sockets as Baton uses them: workers listen, everyone else connects, and no send blocks."""

import contextlib
import hashlib
import hmac
import ipaddress
import threading
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import zmq
from zmq.utils import z85

from baton_config.settings import StartupError, TransportSettings

_GATEWAY_BACKLOG = 50_000  # messages; a gateway that falls this far behind loses its session


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Read `tcp://host:port`; the scheme may be left out."""
        try:
            parts = urlsplit(text if "://" in text else f"tcp://{text}")
            if parts.scheme == "tcp" and parts.hostname and parts.port and parts.path in ("", "/"):
                return cls(parts.hostname, parts.port)
        except ValueError:
            pass
        raise ValueError(f"expected an address such as tcp://127.0.0.1:5601, got {text!r}")

    @property
    def is_ipv6(self) -> bool:
        return ":" in self.host

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"tcp://[{self.host}]:{self.port}" if self.is_ipv6 else f"tcp://{self.host}:{self.port}"


def _curve_keys(shared_secret: str) -> tuple[bytes, bytes]:
    """Derive the public and the secret key, which both ends of every connection use."""
    seed = hashlib.scrypt(shared_secret.encode(), salt=b"baton transport", n=2**12, r=8, p=1, dklen=32)
    secret_key = z85.encode(seed)
    return zmq.curve_public(secret_key), secret_key


def _admit_only(context: zmq.Context[Any], public_key: bytes) -> None:
    """Start a thread that authenticates clients by their key, over ZAP (ZeroMQ RFC 27).

    CURVE alone admits anyone who knows the server's public key, and pyzmq's own authenticator would keep
    the context from terminating.
    """
    admitted = z85.decode(public_key)
    socket: zmq.Socket[bytes] = context.socket(zmq.REP)
    socket.bind("inproc://zeromq.zap.01")

    def answer() -> None:
        with socket, contextlib.suppress(zmq.ZMQError):
            while True:
                version, request, _domain, _address, _identity, mechanism, *key = socket.recv_multipart()
                known = mechanism == b"CURVE" and hmac.compare_digest(b"".join(key), admitted)
                socket.send_multipart([version, request, b"200" if known else b"400", b"", b"", b""])

    threading.Thread(target=answer, name="zap", daemon=True).start()


def is_ready(socket: zmq.Socket[bytes], event: int) -> bool:
    """Whether the socket can receive (`zmq.POLLIN`) or send (`zmq.POLLOUT`). Far cheaper than a poll."""
    return bool(int(socket.get(zmq.EVENTS)) & int(event))


def listen(context: zmq.Context[Any], address: Address, transport: TransportSettings) -> zmq.Socket[bytes]:
    """Bind a worker's ROUTER socket."""
    if not (address.is_loopback or transport.transport_secret or transport.insecure_transport):
        raise StartupError(
            f"{address} is reachable from other hosts. Give every service the same BATON_TRANSPORT_SECRET, "
            "or pass --insecure-transport if the network is private."
        )
    socket: zmq.Socket[bytes] = context.socket(zmq.ROUTER)
    socket.setsockopt(zmq.ROUTER_MANDATORY, 1)
    socket.setsockopt(zmq.LINGER, 0)
    socket.setsockopt(zmq.SNDHWM, _GATEWAY_BACKLOG)
    socket.setsockopt(zmq.RCVHWM, 64)  # a message may hold megabytes of blocks
    socket.setsockopt(zmq.IPV6, address.is_ipv6)
    socket.setsockopt(zmq.TCP_KEEPALIVE, 1)  # or a connection that went dead would keep its descriptor
    socket.setsockopt(zmq.TCP_KEEPALIVE_IDLE, 60)
    # Without a domain, ZeroMQ reads any bytes as its oldest protocol, so a web page could post messages.
    socket.setsockopt(zmq.ZAP_DOMAIN, b"baton")
    if transport.transport_secret:
        public_key, secret_key = _curve_keys(transport.transport_secret)
        _admit_only(context, public_key)
        socket.setsockopt(zmq.CURVE_SERVER, 1)
        socket.setsockopt(zmq.CURVE_SECRETKEY, secret_key)
    try:
        # ZeroMQ cannot bind to a host name. Unlike `::`, `*` also works on a host without IPv6.
        host = {"localhost": "127.0.0.1", "::": "*"}.get(address.host, address.host)
        socket.bind(str(Address(host, address.port)))
    except zmq.ZMQError as error:
        socket.close()
        raise StartupError(
            f"Cannot listen on {address}: {zmq.strerror(error.errno or 0)}. Choose another with --listen."
        ) from None
    return socket


def connect(
    context: zmq.Context[Any], address: Address, transport: TransportSettings, backlog: int
) -> zmq.Socket[bytes]:
    """Open a DEALER socket to a worker, which need not be up yet. It queues `backlog` messages at most."""
    socket: zmq.Socket[bytes] = context.socket(zmq.DEALER)
    socket.setsockopt(zmq.LINGER, 0)
    socket.setsockopt(zmq.SNDHWM, backlog)
    socket.setsockopt(zmq.IPV6, address.is_ipv6)
    if transport.transport_secret:
        public_key, secret_key = _curve_keys(transport.transport_secret)
        socket.setsockopt(zmq.CURVE_SERVERKEY, public_key)
        socket.setsockopt(zmq.CURVE_PUBLICKEY, public_key)
        socket.setsockopt(zmq.CURVE_SECRETKEY, secret_key)
    try:
        socket.connect(str(address))
    except zmq.ZMQError:
        socket.close()
        raise
    return socket
