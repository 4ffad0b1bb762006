import os
import subprocess
import sys
import sysconfig
import zipfile

import pytest
from hatchling.builders.wheel import WheelBuilder


@pytest.fixture(scope="session")
def examples(pytestconfig):
    return pytestconfig.rootpath / "examples"


@pytest.fixture(scope="session")
def python(tmp_path_factory, examples):
    """Runs a Python that has the two wheels and their dependencies."""
    site = tmp_path_factory.mktemp("site")
    for project in (examples.parent, examples / "backend"):
        for wheel in WheelBuilder(str(project)).build(directory=str(site), versions=["standard"]):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)
    path = os.pathsep.join([str(site), sysconfig.get_path("purelib")])
    environment = {**os.environ, "PYTHONPATH": path}

    def run(*arguments, folder=site):
        # -S leaves out the editable install.
        command = [sys.executable, "-S", "-B", *map(str, arguments)]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run.site, run.environment = site, environment
    return run
