"""The choice of interfaces, on hosts that are only described. tests/lab has real ones."""

import pytest

from nodewise.cluster.accelerators import ACCELERATORS
from nodewise.cluster.preflight.host_info import HostInfo, Interface
from nodewise.cluster.preflight.network import Network, matches
from nodewise.cluster.preflight.probe import Beacon, probe_addresses
from nodewise.errors import UserError


def _network(settings=None, own=lambda n: {f"bond0.{n}": [f"10.{n}.0.2"]}):
    """Two hosts, whose bond has no usable address, and whose loopback and docker0 are alike."""
    shared = {"lo": ["127.0.0.1"], "bond0": ["fe80::1"], "docker0": ["172.17.0.1"]}
    hosts = [
        HostInfo(
            name=f"h{n}",
            port=4000 + n,
            settings=settings or {},
            interfaces=[
                Interface(name=name, addresses=found, megabits=100_000 if name == "ib0" else 0)
                for name, found in (shared | own(n)).items()
            ],
        )
        for n in (1, 2)
    ]
    return Network(hosts, [dict.fromkeys(["127.0.0.1", "172.17.0.1"], "as its peer has")] * 2)


@pytest.mark.parametrize(("kind", "library"), [("cuda", "NCCL"), ("dcu", "NCCL"), ("npu", "HCCL")])
def test_each_host_gets_its_own_interface_by_its_whole_name(kind, library):
    assert _network().variables(1, ACCELERATORS[kind]) == {
        f"{library}_SOCKET_IFNAME": "=bond0.2",
        f"{library}_SOCKET_FAMILY": "AF_INET",
        "GLOO_SOCKET_IFNAME": "bond0.2",
        "MASTER_ADDR": "10.1.0.2",
        "MASTER_PORT": "4001",
    }


def test_the_fastest_interface_that_works_is_taken():
    network = _network(own=lambda n: {"eth0": [f"10.0.0.{n}"], "ib0": [f"10.9.0.{n}"]})
    assert [choice.interface for choice in network.choices] == ["ib0", "ib0"]


def test_hosts_with_only_ipv6_use_it():
    chosen = _network(own=lambda n: {"eth0": [f"fd00::{n}"]}).variables(1, ACCELERATORS["cuda"])
    assert (chosen["NCCL_SOCKET_FAMILY"], chosen["MASTER_ADDR"]) == ("AF_INET6", "fd00::1")


def test_hosts_with_no_family_in_common_are_named():
    with pytest.raises(UserError, match=r"no address family in common: h1 10.0.0.1, h2 fd00::2"):
        _network(own=lambda n: {"eth0": ["10.0.0.1" if n == 1 else "fd00::2"]})


def test_a_setting_that_works_is_left_alone_and_gloo_follows_it():
    network = _network(
        {"NCCL_SOCKET_IFNAME": "eth"}, lambda n: {"eth0": [f"10.0.0.{n}"], "ib0": [f"10.9.0.{n}"]}
    )
    assert network.variables(0, ACCELERATORS["cuda"]) == {
        "GLOO_SOCKET_IFNAME": "eth0",
        "MASTER_ADDR": "10.0.0.1",
        "MASTER_PORT": "4001",
    }


@pytest.mark.parametrize(
    ("variable", "value", "cause", "works"),
    [
        ("NCCL_SOCKET_IFNAME", "bond0", "selects bond0, which has only the link-local", "=bond0.1"),
        ("NCCL_SOCKET_IFNAME", "xxx", "selects nothing usable among lo, bond0", "=bond0.1"),
        ("NCCL_SOCKET_IFNAME", "^lo,bond", "selects docker0, which has the address", "=bond0.1"),
        ("HCCL_SOCKET_IFNAME", "=bond0.2", "selects nothing usable", "=bond0.1"),
        # gloo knows no prefixes, and no leading `=`.
        ("GLOO_SOCKET_IFNAME", "bond", "selects nothing usable", "bond0.1"),
        ("GLOO_SOCKET_IFNAME", "=bond0.1", "selects nothing usable", "bond0.1"),
        ("NCCL_SOCKET_FAMILY", "AF_INET6", "", "AF_INET"),
        ("HCCL_IF_IP", "172.17.0.1", "its peers do not reach it", "10.1.0.2"),
    ],
)
def test_a_setting_that_cannot_work_is_named_with_one_that_does(variable, value, cause, works):
    with pytest.raises(UserError) as refusal:
        _network({variable: value})
    assert str(refusal.value).startswith(f"{variable}={value} cannot work on h1: ")
    assert cause in str(refusal.value)
    assert f"What works there is {variable}={works} " in str(refusal.value)


@pytest.mark.parametrize(
    ("value", "selected"),
    [("eth1", "eth1 eth10"), ("=eth1", "eth1"), ("^eth", "ib0"), ("^=eth1,ib0", "eth10")],
)
def test_lists_are_read_as_nccl_reads_them(value, selected):
    assert [name for name in ("eth1", "eth10", "ib0") if matches(value, name)] == selected.split()


def test_an_address_counts_as_reached_only_if_the_right_host_answers():
    beacon = Beacon(on_loopback=True)
    right, wrong = (("127.0.0.1", beacon.port, name) for name in (beacon.name, "0" * 16))
    assert probe_addresses([right, wrong]) == [None, "another host answers"]
    beacon.hand_over().close()
    assert probe_addresses([right]) == ["connection refused"]
