"""No modules import each other in a circle, not even inside a function or for types alone.

import-linter's `acyclic_siblings` compares the children of a package. It misses a circle through a
package's own `__init__.py`, and the packages that no contract names.
"""

import graphlib
import tomllib
from pathlib import Path

import grimp


def test_no_import_is_circular():
    settings = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text("utf-8"))
    graph = grimp.build_graph(*settings["tool"]["importlinter"]["root_packages"], cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert "ggpy.schedule.compile" in imports["ggpy"]
    graphlib.TopologicalSorter(imports).prepare()  # its CycleError lists the circle
