"""Test hosts: network and UTS namespaces on a switch of their own, which only this machine is plugged into too.

    with cluster("near", "far") as (near, far):
        subprocess.run([*far.prefix, "hostname"])

A node has no route to anywhere else. Each namespace is held by a process that ends with the test, also a killed one,
and its interfaces go with it. So there is nothing to clean up, and tests can run side by side.
"""

import ipaddress
import random
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

_SUBNETS = list(ipaddress.ip_network("198.18.0.0/16").subnets(new_prefix=28))  # reserved for test networks
_NOT_ALLOWED = (
    "these tests make network namespaces, which takes root, or a user namespace: "
    "unshare -Urn sh -c 'ip link set lo up && pytest tests/integration/cluster'"
)


def _ip(prefix, *commands):
    program = shutil.which("ip") or shutil.which("ip", path="/usr/sbin:/sbin")
    assert program, "ip is not installed; on Debian: apt-get install iproute2"
    done = subprocess.run([*prefix, program, "-batch", "-"], input="\n".join(commands), text=True, capture_output=True)
    if done.returncode:
        raise OSError(f"ip {'; '.join(commands)}: {done.stderr.strip()}")
    return done.stdout


def _inside(pid):
    return ["nsenter", f"--target={pid}", "--net", "--uts"]


@dataclass(frozen=True)
class Node:
    name: str
    address: str
    pid: int
    switch_pid: int
    hosts_file: str

    @property
    def prefix(self):
        """Goes before a command, to run it on this node."""
        script = 'mount --bind "$0" /etc/hosts && exec "$@"'
        return [*_inside(self.pid), "unshare", "--mount", "sh", "-c", script, self.hosts_file]

    def unplug(self):
        _ip(_inside(self.switch_pid), f"link set port{self.pid} nomaster")


@contextmanager
def _namespace(host_name):
    script = 'hostname "$0" && echo ready && exec cat'
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(["unshare", "--net", "--uts", "sh", "-c", script, host_name], text=True, **pipes) as holder:
        try:
            assert holder.stdout.readline() == "ready\n", f"{_NOT_ALLOWED} ({holder.stderr.read().strip()})"
            yield holder.pid
        finally:
            holder.kill()


def _plug_in_this_machine(switch_pid):
    """Returns a subnet of our own. The name of the interface is the claim on it."""
    for number in random.Random().sample(range(len(_SUBNETS)), 20):
        name, subnet = f"te-test{number}", _SUBNETS[number]
        try:
            _ip([], f"link add {name} type veth peer name uplink netns {switch_pid}")
        except OSError as error:
            assert "exists" in str(error), f"{_NOT_ALLOWED} ({error})"
        else:
            _ip([], f"address add {subnet[1]}/{subnet.prefixlen} dev {name}", f"link set {name} up")
            return subnet
    raise AssertionError("every subnet that was tried belongs to another test")


@contextmanager
def cluster(*names):
    """Yields a `Node` for each host name. Its interface is eth0, and it knows the others by name."""
    with ExitStack() as stack:
        switch = stack.enter_context(_namespace("switch"))
        subnet = _plug_in_this_machine(switch)
        _ip(_inside(switch), "link add hub up type bridge", "link set uplink master hub up")
        hosts = stack.enter_context(tempfile.NamedTemporaryFile("w", prefix="hosts-"))
        print("127.0.0.1 localhost", *(f"{subnet[n]} {name}" for n, name in enumerate(names, 2)), sep="\n", file=hosts)
        hosts.flush()
        nodes = []
        for number, name in enumerate(names, 2):
            pid, address = stack.enter_context(_namespace(name)), str(subnet[number])
            cable = f"link add port{pid} type veth peer name eth0 netns {pid}"
            _ip(_inside(switch), cable, f"link set port{pid} master hub up")
            _ip(
                _inside(pid), f"address add {address}/{subnet.prefixlen} dev eth0", "link set eth0 up", "link set lo up"
            )
            nodes.append(Node(name, address, pid, switch, hosts.name))
        yield nodes
