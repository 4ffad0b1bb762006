"""Starting and joining Ray."""

import ipaddress
import socket

import pytest

import ggpy as gg
from ggpy.llm.distributed import cluster


def test_the_cluster_has_two_nodes_that_keep_to_loopback_and_report_nothing(ray_cluster):
    ray = cluster.connect(ray_cluster)
    import psutil  # Ray brings its own

    assert [node["Alive"] for node in ray.nodes()] == [True, True]
    processes = psutil.Process().children(recursive=True)
    processes = [process for process in processes if process.status() != psutil.STATUS_ZOMBIE]
    sockets = [one for process in processes for one in process.net_connections()]
    hosts = {
        ipaddress.ip_address(end.ip) for one in sockets for end in (one.laddr, one.raddr) if end
    }
    assert hosts and all((getattr(host, "ipv4_mapped", None) or host).is_loopback for host in hosts)
    # The API server is what reports usage and asks for a cloud's metadata.
    assert not any("dashboard.py" in " ".join(process.cmdline()) for process in processes)


def test_a_process_keeps_to_the_cluster_it_joined(ray_cluster):
    assert cluster.connect().get_runtime_context().gcs_address == ray_cluster
    with (
        socket.create_server(("127.0.0.1", 0)) as other,
        pytest.raises(gg.Error, match=ray_cluster),
    ):
        cluster.connect(f"127.0.0.1:{other.getsockname()[1]}")


@pytest.mark.parametrize("address", ["auto", "", "127.0.0.1", "127.0.0.1:port", None])
def test_a_cluster_must_be_named(ray_cluster, address):
    with pytest.raises(gg.Error, match="host:port"):
        cluster.connect(address)


def test_an_address_where_nothing_listens_is_refused_at_once(ray_cluster, monkeypatch):
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(gg.Error, match=r"cannot use the cluster .*refused"):
            cluster.connect(f"127.0.0.1:{deaf.getsockname()[1]}")
