"""Hosts in network namespaces, joined by bridges and shaped links, for tests and benchmarks."""

import os
import secrets
import shutil
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path

from rigs.wan import delay_line
from rigs.wan.certificates import Authority
from tensorway.core.cluster.declared import Cluster
from tensorway.formats.config.cluster import dump_cluster
from tensorway.launch import daemon

# This names the host of the coordinator and of commands, and also their unshaped network.
CONTROL = "control"
_SWITCH = "switch"
_PORT = 7400


@cache
def unavailable():
    """Returns why namespaces cannot be made here, or None if they can."""
    if not (shutil.which("ip") and shutil.which("tc")):
        return "network namespaces need iproute2"
    try:
        with Namespaces() as namespaces:
            namespaces.join("probe", "net", 1e6)
    except RuntimeError as error:
        return f"network namespaces with tbf need root: {error}"
    return None


class Namespaces:
    """Nothing is added to the machine's own namespace, and all is removed on exit.

    Bandwidths are bytes a second in each direction. Every network lies in 10.77.0.0/16.
    Crossing an uplink and back takes `round_trip` seconds.
    """

    def __init__(self, round_trip=0):
        self._round_trip = round_trip
        self._delay_lines = []
        self._prefix = f"tw{os.getpid()}{secrets.token_hex(2)}"
        self._hosts = []
        self._networks = []
        self._members = Counter()
        self._ports = {}  # (host, network) or (network, network) -> the switch's interface
        self._addresses = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        while self._delay_lines:
            self._delay_lines.pop().communicate(timeout=30)
        for host in self._hosts:
            subprocess.run(["ip", "netns", "del", self.name(host)], check=False, timeout=30)
        self._hosts.clear()

    def name(self, host):
        return f"{self._prefix}-{host}"

    def prefix(self, host):
        """Returns the words to put before a command to run it on a host."""
        return ["ip", "netns", "exec", self.name(host)]

    def address(self, host, network):
        return self._addresses[host, network]

    def join(self, host, network, bandwidth=None, nic=None):
        """Give a host a NIC on a network, making either if it is new. Returns its address.

        Other methods know the NIC by its network, or by `nic` if the host has several there.
        """
        bridge, port = self._bridge(network), f"p{len(self._ports)}"
        self._add_host(host)
        self._members[network] += 1
        address = f"10.77.{self._networks.index(network)}.{self._members[network]}"
        self._ip(_SWITCH, f"link add {port} type veth peer name {port} netns {self.name(host)}")
        self._ip(_SWITCH, f"link set {port} master {bridge} up")
        self._ip(host, f"addr add {address}/24 dev {port}")
        self._ip(host, f"link set {port} up")
        nic = nic or network
        self._ports[host, nic], self._addresses[host, nic] = port, address
        if bandwidth:
            self.shape(host, nic, bandwidth)
        return address

    def add_uplink(self, first, second, bandwidth):
        """Call once the networks' hosts have joined. Uplinks must not form a ring."""
        near, far = f"p{len(self._ports)}", f"p{len(self._ports) + 1}"
        if self._round_trip:
            self._add_delay_line(near, far)
        else:
            self._ip(_SWITCH, f"link add {near} type veth peer name {far}")
        for port, here, there in ((near, first, second), (far, second, first)):
            self._ip(_SWITCH, f"link set {port} master {self._bridge(here)} up")
            self._limit(_SWITCH, port, bandwidth)
            self._ports[here, there] = port
            for host, network in self._addresses:
                if network == here and (host, there) not in self._addresses:
                    subnet = f"10.77.{self._networks.index(there)}.0/24"
                    self._ip(host, f"route replace {subnet} dev {self._ports[host, here]}")

    def set_round_trip(self, seconds):
        for line in self._delay_lines:
            print(seconds / 2, file=line.stdin, flush=True)

    def refuse_inbound(self, host):
        """Gives a host a firewall that drops every TCP connection from outside. It needs nft."""
        chain = "chain input { type filter hook input priority 0; "
        rule = "iifname != lo tcp flags & (syn | ack) == syn drop; }"
        _run([*self.prefix(host), "nft", f"table inet firewall {{ {chain}{rule}; }}"])

    def shape(self, host, network, bandwidth):
        """Set a NIC's speed, also while it is in use."""
        for side in (host, _SWITCH):
            self._limit(side, self._ports[host, network], bandwidth)

    def set_link(self, host, network, up):
        """Disconnect a host's NIC at the switch, or reconnect it."""
        self._ip(_SWITCH, f"link set {self._ports[host, network]} {'up' if up else 'down'}")

    def sent_bytes(self, sender, network):
        """Returns the bytes sent by a host, or by a network over an uplink, headers included."""
        host = sender if (sender, network) in self._addresses else _SWITCH
        counter = f"/sys/class/net/{self._ports[sender, network]}/statistics/tx_bytes"
        return int(_run([*self.prefix(host), "cat", counter]))

    def build(self, topology):
        """Lay out a topology, and return it with its addresses filled in."""
        nodes = []
        for node in topology.nodes:
            members = [
                replace(member, address=self.join(node.name, member.network, member.bandwidth))
                for member in node.networks
            ]
            nodes.append(replace(node, networks=tuple(members)))
        for uplink in topology.uplinks:
            self.add_uplink(*uplink.between, uplink.bandwidth)
        return replace(topology, nodes=tuple(nodes))

    def _add_delay_line(self, near, far):
        command = [sys.executable, delay_line.__file__, near, far, str(self._round_trip / 2)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._delay_lines.append(subprocess.Popen([*self.prefix(_SWITCH), *command], **pipes))
        self._delay_lines[-1].stdout.readline()

    def _bridge(self, network):
        if network not in self._networks:
            self._add_host(_SWITCH)
            self._networks.append(network)
            self._ip(_SWITCH, f"link add b{len(self._networks) - 1} up type bridge")
        return f"b{self._networks.index(network)}"

    def _add_host(self, host):
        if host not in self._hosts:
            _run(["ip", "netns", "add", self.name(host)])
            self._hosts.append(host)
            self._ip(host, "link set lo up")

    def _ip(self, host, command):
        _run(["ip", "-n", self.name(host), *command.split()])

    def _limit(self, host, port, bandwidth):
        tbf = f"qdisc replace dev {port} root tbf rate {bandwidth * 8:.0f}bit"
        _run(["tc", "-n", self.name(host), *tbf.split(), "burst", "256kb", "latency", "20ms"])


class ShapedCluster:
    """A coordinator and an agent for each node, in namespaces shaped as the topology declares.

    With `coordinator_on`, the coordinator is on that network, so agents may reach it by an uplink.
    With `tls`, every daemon has a certificate.
    """

    def __init__(
        self, namespaces, topology, folder, env, coordinator_on=CONTROL, tls=False, agent_args=()
    ):
        self.namespaces = namespaces
        if coordinator_on != CONTROL:  # It gets its routes when the uplinks are made.
            namespaces.join(CONTROL, coordinator_on)
        self.topology = namespaces.build(topology)
        self.folder = Path(folder)
        self.env = {"TENSORWAY_TOKEN": secrets.token_hex(16), **env}
        if coordinator_on == CONTROL:
            namespaces.join(CONTROL, CONTROL)
        host = namespaces.address(CONTROL, coordinator_on)
        self.coordinator = f"{host}:{_PORT}"
        self.daemons = {}
        self.coordinator_args, self._agent_args = [], agent_args
        self._file = self.folder / "cluster.yaml"
        registers = {node.name: node.devices[0].registers for node in topology.nodes}
        self._file.write_text(dump_cluster(Cluster(self.topology, registers)))
        for node in topology.nodes if coordinator_on == CONTROL else ():
            namespaces.join(node.name, CONTROL)
        self.tls_args = {}
        if tls:
            authority = Authority(folder)
            held = {n.name: [m.address for m in n.networks] for n in self.topology.nodes}
            for name, addresses in (held | {CONTROL: [host]}).items():
                self.tls_args[name] = authority.sign(name, *addresses)

    def start(self, host):
        """Start the coordinator (on CONTROL) or a node's agent, without waiting for it."""
        if host == CONTROL:
            arguments = ["coordinator", "--listen", self.coordinator, *self.coordinator_args]
        else:
            arguments = ["agent", "--coordinator", self.coordinator, "--name", host]
            arguments += ["--socket", str(self.socket(host)), "--data-dir", str(self.folder)]
            arguments += self._agent_args
        arguments += ["--cluster", str(self._file), *self.tls_args.get(host, ())]
        log, prefix = self.folder / f"{host}.log", self.namespaces.prefix(host)
        self.daemons[host] = daemon.Daemon(host, arguments, log, env=self.env, prefix=prefix)
        return self.daemons[host]

    def socket(self, node):
        """The socket is a file, so `tensorway.connect` reaches it from any namespace."""
        return self.folder / f"{node}.sock"

    def run(self, command, timeout=120):
        """Run a command where the coordinator can be reached, and return its output."""
        env = os.environ | self.env | {"TENSORWAY_COORDINATOR": self.coordinator}
        return _run([*self.namespaces.prefix(CONTROL), *map(str, command)], timeout, env)


@contextmanager
def shaped_cluster(topology, folder, env=None, round_trip=0, **options):
    with ExitStack() as stack:
        namespaces = stack.enter_context(Namespaces(round_trip))
        cluster = ShapedCluster(namespaces, topology, folder, env or {}, **options)
        stack.callback(lambda: daemon.stop(cluster.daemons.values()))
        hosts = [CONTROL, *(node.name for node in topology.nodes)]
        daemon.wait_ready([cluster.start(host) for host in hosts], 120)
        yield cluster


def _run(command, timeout=30, env=None):
    done = subprocess.run(command, capture_output=True, text=True, timeout=timeout, env=env)
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)}: {done.stderr.strip() or done.stdout}")
    return done.stdout
