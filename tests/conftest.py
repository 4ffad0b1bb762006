"""Fixtures for every test: the backends, and the data that is kept outside the project."""

import gc
import importlib.util
import logging.handlers
import os
import re
import signal
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import ggpy as gg
from ggpy.llm.distributed import cluster
from tests.devices import BACKENDS, SLOW

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# A shell starts its background jobs with Ctrl-C ignored, and their children inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Vulkan's loader ignores a layer that is not installed.
os.environ.setdefault("VK_INSTANCE_LAYERS", "VK_LAYER_KHRONOS_validation")
os.environ.setdefault(
    "VK_LAYER_ENABLES", "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT"
)


def pytest_addoption(parser):
    parser.addoption(
        "--require",
        default="",
        help="fail, and do not skip, without these: shared, nvrtc, layers, ray and backends",
    )


def pytest_itemcollected(item):
    if re.match("|".join(SLOW), item.name):
        item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks every module and test again


@pytest.fixture(scope="session", autouse=True)
def untuned(tmp_path_factory):
    """What `ggpy tune` has stored on this machine must not change what the tests see."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GGPY_TUNING_DIR", str(tmp_path_factory.mktemp("tuning")))
        yield


@pytest.fixture(scope="session")
def layer_log():
    handler = logging.handlers.BufferingHandler(capacity=2**30)
    logging.getLogger("ggpy.vulkan").addHandler(handler)
    return handler


@pytest.fixture(autouse=True)
def silent_layers(layer_log):
    """Any message from Vulkan's validation layers fails the test."""
    yield
    messages = [record.getMessage() for record in layer_log.buffer]
    layer_log.flush()
    assert not messages


@pytest.fixture(scope="session")
def lacking(pytestconfig):
    """`lacking(what, reason)` skips the test, or fails it if `--require` names that thing."""
    required = pytestconfig.getoption("require").split(",")
    return lambda what, reason: (pytest.fail if what in required else pytest.skip)(reason)


@pytest.fixture(scope="session")
def need(lacking):
    """`need("cuda")` skips the test, with the reason, where that backend cannot run."""
    problems = {device.name: device.problem for device in gg.devices()}

    def check(name):
        if problem := problems.get(name, "it is not installed"):
            lacking(name, f"no {name} backend: {problem}")
        return name

    return check


@pytest.fixture(scope="session", params=BACKENDS)
def backend(request, need):
    return need(request.param)


@pytest.fixture(scope="session", params=BACKENDS[1:])
def tuned_backend(request, need):
    """Each backend that generates kernels."""
    return need(request.param)


@pytest.fixture(scope="session")
def shared(pytestconfig, lacking):
    folder = Path(os.environ.get("GGPY_TEST_DATA") or pytestconfig.rootpath.parent / "shared")
    if not (folder / "models").is_dir():
        lacking("shared", f"no test data in {folder}; set GGPY_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def ray_cluster(lacking, untuned):
    """The address of a Ray cluster on loopback: two nodes of two CPUs, with this process joined."""
    if not importlib.util.find_spec("ray"):
        lacking("ray", "Ray is not installed")
    # Not under tmp_path, as the paths of its sockets would be too long.
    with (
        tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("RAY_TMPDIR", folder)
        patch.setenv("RAY_enable_worker_prestart", "0")
        patch.setenv("RAY_prestart_worker_first_driver", "0")
        with cluster.starting_nodes():
            from ray.cluster_utils import Cluster

            nodes = Cluster(enable_token_auth=False)
            for _ in range(2):
                nodes.add_node(num_cpus=2, include_dashboard=False, no_monitor=True)
        ray = cluster.connect(nodes.address)
        yield nodes.address
        ray.shutdown()
        nodes.shutdown()
