"""The wheel, away from this source tree."""

import ast
import itertools
import re
import sys
import tomllib

import pytest

from ggpy import llm
from tests.llm import tiny
from tests.tools.server.serving import command

THE_COMMAND = """
from importlib.metadata import distribution
distribution("ggpy-runtime").entry_points["ggpy"].load()()
"""


def read_project(root):
    settings = tomllib.loads((root / "pyproject.toml").read_text("utf-8"))
    packages = settings["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    return settings["project"], [root / package for package in packages]


def files_in(folder):
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {x for x in paths if "__pycache__" not in x.parts and not x.name.startswith(".")}


def test_it_holds_every_file_of_every_package(python, pytestconfig):
    root = pytestconfig.rootpath
    for package in [root / "ggpy", *root.glob("*/ggpy_*/py.typed")]:
        folder = package if package.is_dir() else package.parent
        assert files_in(python.site / folder.name) == files_in(folder)
        assert (python.site / folder.name / "py.typed").exists()


def test_every_library_that_it_imports_is_declared(pytestconfig):
    project, packages = read_project(pytestconfig.rootpath)
    extras = [x for name, x in project["optional-dependencies"].items() if name != "peers"]
    requirements = itertools.chain(project["dependencies"], *extras)
    declared = {re.match(r"\w+", requirement)[0] for requirement in requirements}
    imported = set()
    for path in (path for package in packages for path in package.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    imported -= {package.name for package in packages} | sys.stdlib_module_names
    assert {"protobuf" if x == "google" else x for x in imported} <= declared


def test_its_command_runs_a_model(python, tmp_path, need):
    folder = tiny.write_tokenizer(tiny.write_llama_folder(tmp_path / "a é", *tiny.llama()))
    flags = ["-m", folder, "-b", need("cpu"), "-p", "a", "--raw", "-n", 4, "--temp", 0]
    reply = "".join(llm.load(folder, "numpy").generate("a", 4, temperature=0))
    assert python("-c", THE_COMMAND, "run", *flags, folder=tmp_path) == reply + "\n"


@pytest.mark.slow
def test_its_command_serves_a_hub_model(python, tmp_path, need):
    flags = ["-m", "HuggingFaceTB/SmolLM2-135M-Instruct", "-b", need("cpu")]
    away = {"python": ["-S", "-B", "-c", THE_COMMAND], "cwd": tmp_path, "env": python.environment}
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with command(*flags, **away) as (server, _):
        reply = server.openai.chat.completions.create(
            model="any", messages=messages, max_tokens=12, temperature=0
        )
    assert "Paris" in reply.choices[0].message.content
