"""Starts or joins a Ray cluster. One that starts here listens on loopback and reports no usage."""

import contextlib
import logging
import os
import socket
from collections.abc import Iterator
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

from ggpy.errors import BackendError, Error
from ggpy.runtime import discovery

LOCAL = "local"
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_SECONDS_TO_ANSWER = 5

_owners: set[int] = set()  # the process that connected, which a forked child is not


def may_use_gpus(backends: Any) -> bool:
    """Whether a worker with this `backend=` should get a GPU, if the cluster has any."""
    names = backends if isinstance(backends, list | tuple) else [backends]
    return any(x is None or not discovery.backend_class(x.partition(":")[0]).host for x in names)


def refuse_in_a_fork() -> None:
    """Ray's threads stay with the parent, so a child would wait for them for ever."""
    if _owners and os.getpid() not in _owners:
        raise BackendError(
            'ray: a forked child cannot use its parent\'s cluster; start the process with "spawn"'
        )


def connect(address: str = LOCAL, **local: Any) -> Any:
    """The `ray` module, connected to the cluster at `host:port`, or to a new one on this machine.

    A process has one connection: "local" uses the one that exists. `local` holds arguments of
    `ray.init` for a new cluster, which ends with this process.
    """
    ray = _import_ray()
    if ray.is_initialized():
        refuse_in_a_fork()
    _owners.add(os.getpid())
    if ray.is_initialized():
        joined = ray.get_runtime_context().gcs_address
        if address != LOCAL and _resolved(address) != _resolved(joined):
            raise Error(f"ray: cannot join {address}, as this process is connected to {joined}")
        return ray
    try:
        if address == LOCAL:
            with starting_nodes():
                ray.init(LOCAL, include_dashboard=False, logging_level=logging.ERROR, **local)
        else:
            host, port = _resolved(address)
            # Ray itself would try for minutes.
            socket.create_connection((host, port), _SECONDS_TO_ANSWER).close()
            if host in _LOOPBACK:
                _keep_to_loopback()
            ray.init(address, logging_level=logging.ERROR)
    except Error:
        raise
    except Exception as error:  # Ray raises plain ones too, as when a node is slow to start
        raise Error(f"ray: cannot use the cluster {address!r}: {error}") from error
    return ray


@contextlib.contextmanager
def starting_nodes() -> Iterator[None]:
    """Nodes that start in this block listen on loopback, and contact nothing else."""
    _import_ray()
    _keep_to_loopback()
    # Even with the dashboard and usage reports off, the head's API server asks the clouds'
    # metadata addresses where it runs, and no setting stops that. Nothing here needs the server.
    no_server = mock.patch("ray._private.node.Node.start_api_server")
    # A TPU is looked up at such an address too, and no backend could use it.
    no_tpus = mock.patch(
        "ray._private.accelerators.TPUAcceleratorManager.get_current_node_num_accelerators",
        return_value=0,
    )
    with no_server, no_tpus:
        yield


def _import_ray() -> Any:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    try:
        import ray
    except ImportError as error:
        raise Error('Ray is not installed: pip install ".[ray]" in ggpy\'s folder') from error
    return ray


def _keep_to_loopback() -> None:
    """Keep Ray from listening on every interface, and from advertising the machine's address.

    Ray reads its environment variable for this on import, which the caller may have done already.
    """
    from ray._private import ray_constants

    os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"  # for the processes it starts
    ray_constants.ENABLE_RAY_CLUSTER = False


def _resolved(address: Any) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        if isinstance(address, str) and parts.hostname and parts.port and not parts.path:
            host, port = socket.getaddrinfo(parts.hostname, parts.port)[0][4][:2]
            return (_LOOPBACK[0] if host in _LOOPBACK else str(host)), int(port)
    except ValueError:
        pass
    except OSError as error:
        raise Error(f"ray: cannot find the host of {address!r}: {error}") from error
    raise Error(f"ray: a cluster is {LOCAL!r} or its head's 'host:port'; got {address!r}")
