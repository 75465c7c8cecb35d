import contextlib
import socket

import pytest
import zmq

from baton.serve.ports import free_ports
from baton_config.settings import TransportSettings
from baton_wire import sockets


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_a_worker_on_the_unspecified_ipv6_address_is_reached_by_both_families(host):
    if host == "::1" and not socket.has_dualstack_ipv6():
        pytest.skip("hardware: this host has no IPv6")
    (port,), transport = free_ports(1), TransportSettings("a secret")
    context = zmq.Context()
    with (
        sockets.listen(context, sockets.Address("::", port), transport) as worker,
        sockets.connect(context, sockets.Address(host, port), transport, 1) as gateway,
    ):
        gateway.send(b"hello")
        assert worker.poll(20_000) and worker.recv_multipart()[1:] == [b"hello"]
    context.term()


def test_a_worker_hangs_up_on_http_and_reads_no_message_from_it():
    address = sockets.Address("127.0.0.1", free_ports(1)[0])
    with (
        zmq.Context() as context,
        sockets.listen(context, address, TransportSettings()) as worker,
        socket.create_connection((address.host, address.port), timeout=20) as browser,
    ):
        browser.sendall(b"POST / HTTP/1.1\r\nHost: localhost\r\n\r\n" + b"b" * 2000)
        with contextlib.suppress(ConnectionResetError):
            while browser.recv(4096):
                pass
        assert not worker.poll(0)
