"""Hosts on a private network, as Compose makes them, out of Linux namespaces."""

import contextlib
import ctypes
import os
import shutil
import subprocess
from pathlib import Path

_CLONE_NEWNET = 0x40000000


def is_available():
    tools = all(map(shutil.which, ("ip", "nsenter", "unshare")))
    probe = ["unshare", "--net", "--mount", "ip", "link", "add", "probe", "type", "bridge"]
    return tools and subprocess.run(probe, capture_output=True).returncode == 0


class Host:
    def __init__(self, name, address, hosts_file):
        self.name = name
        self.address = address
        # The namespaces last as long as this process, which ends when its input does.
        script = 'mount --bind "$0" /etc/hosts && ip link set lo up && echo up && exec cat'
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--mount", "sh", "-c", script, hosts_file],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._holder.stdout.readline() == b"up\n"
        self.pid = self._holder.pid

    def command(self, words):
        return ["nsenter", f"--target={self.pid}", "--net", "--mount", *words]

    def ip(self, *lines):
        subprocess.run(
            self.command(["ip", "-batch", "-"]), input="\n".join(lines) + "\n", text=True, check=True
        )

    def close(self):
        self._holder.communicate()


class Network:
    def __init__(self, folder):
        self._hosts_file = Path(folder, "hosts")
        self._hosts_file.touch()
        self._switch = Host("switch", "10.77.0.1", self._hosts_file)
        self._switch.ip("link add lan type bridge", "address add 10.77.0.1/24 dev lan", "link set lan up")
        self._hosts = []
        self._listed = []

    def add(self, name):
        """A name may be added again, and then resolves to every host that has it."""
        number = len(self._hosts) + 2
        host = Host(name, f"10.77.0.{number}", self._hosts_file)
        self._hosts.append(host)
        self._switch.ip(
            f"link add port{number} type veth peer name eth0 netns {host.pid}",
            f"link set port{number} master lan up",
        )
        host.ip(f"address add {host.address}/24 dev eth0", "link set eth0 up")
        self._list([*self._listed, host])
        return host

    def unlist(self, host):
        self._list([each for each in self._listed if each is not host])

    def _list(self, hosts):
        self._listed = hosts
        lines = "".join(f"{host.address} {host.name}\n" for host in hosts)
        with self._hosts_file.open("r+") as file:  # in place and never empty, as it is mounted and in use
            file.write(f"127.0.0.1 localhost\n{lines}".ljust(1000))

    @contextlib.contextmanager
    def joined(self):
        """Sockets that this thread opens meanwhile are on the network."""
        libc = ctypes.CDLL(None)
        outside = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        inside = os.open(f"/proc/{self._switch.pid}/ns/net", os.O_RDONLY)
        try:
            assert libc.setns(inside, _CLONE_NEWNET) == 0
            yield
        finally:
            libc.setns(outside, _CLONE_NEWNET)
            os.close(inside)
            os.close(outside)

    def close(self):
        for host in (*self._hosts, self._switch):
            host.close()
