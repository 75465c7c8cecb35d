import socket

from baton.serve.ports import free_ports


def test_a_free_port_goes_to_the_server_that_names_it_and_to_no_other_socket():
    ports = free_ports(500)
    others = set()
    for _ in range(2000):
        with socket.create_server(("127.0.0.1", 0)) as other:
            others.add(other.getsockname()[1])
    assert len(set(ports)) == 500 and others.isdisjoint(ports)
    socket.create_server(("127.0.0.1", ports[0])).close()
