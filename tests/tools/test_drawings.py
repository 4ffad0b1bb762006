"""`plan.to_dot()`, and the page of `ggpy explain --html`."""

import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest

import ggpy as gg
from ggpy.runtime.reports.outline import Outline
from ggpy_numpy.backend import interpreter
from ggpy_patterns import lerp, norm_mul
from ggpy_tools import cli
from tests.llm import tiny
from tests.pages import Page

HOSTILE = '<script>alert("&amp;\\N")</script>'


class Picky(gg.HostBackend):
    registry = gg.Registry()


Picky.registry.runs(*gg.ops_of("elementwise", "row", "scatter"), kernel=interpreter)
Picky.registry.fuses(norm_mul, kernel=interpreter)
Picky.registry.fuses(lerp, kernel=interpreter, when=lambda span: f"no {HOSTILE}")


@pytest.fixture(scope="module")
def plan():
    """A first span, six layers of five spans with a store after the third, and a last span."""
    x, updates = gg.tanh(gg.input(HOSTILE, (2, 8))), {}
    for layer in range(6):
        gain, w = gg.const(np.ones(8), name=f"gain{layer}"), gg.const(np.eye(8))
        x = lerp(x, gg.mul_mat(w, gg.rms_norm(x, 0.1) * gain), gain)
        if layer == 2:
            cache = gg.state(np.zeros((4, 8)))
            updates[cache] = gg.set_rows(cache, x, [0, 1])
    return gg.compile(gg.exp(x), [Picky("picky"), "numpy"], updates=updates)


def test_repeated_layers_are_folded(plan):
    outline = Outline(plan.steps)
    (fold,) = (section for section in outline.sections if section.times > 1)
    layer = [outline.spans[at] for at in fold.shown]
    assert fold.times == 6
    assert [x.ops for x in layer if x.ops != ["CPY"]] == [
        ["RMS_NORM", "MUL"], ["MUL_MAT"], ["SUB"], ["MUL"], ["ADD"]
    ]  # fmt: skip
    assert sorted(outline.numbers) == list(range(len(plan.steps)))


def test_the_page_colours_steps_and_shows_names_and_refusals_as_text(plan):
    page = Page(plan.to_html(title=HOSTILE))
    assert page.self_contained
    assert page.tags.count("script") == 1  # the one that lights the arrows
    assert page.texts.count(HOSTILE) == 3  # the title, the heading and the input
    assert f"refused lerp (SUB MUL ADD): no {HOSTILE}" in page.texts
    assert "gain0" in page.texts
    assert "gain1" not in page.texts
    # Fused and unfused on one backend, and unfused on the other.
    assert len({step["style"].partition(";")[2] for step in page.having("entry")}) == 3
    assert {"1 2", "0 1"} <= {arrow["data-ends"] for arrow in page.having("forward")}
    assert page.having("backward")


def test_only_a_refusal_that_leaves_ops_unfused_is_red(plan):
    assert len(Page(plan.to_html()).having("refused")) == 1
    x = gg.input("x", (1, 8))
    fused = gg.compile(gg.mul_mat(np.eye(8), gg.rms_norm(x, 0.1) * x), "cpu")
    page = Page(fused.to_html())
    assert "1 refused" in page.texts and not page.having("refused")


def test_the_text_folds_layers_and_gives_names_and_shapes(plan):
    lines = plan.explain().splitlines()
    assert lines[1].strip() == f"{HOSTILE} -> (2, 8)" and lines[2].startswith(
        "6 times, from span 1"
    )
    assert "|       #0, gain0 -> (2, 8)" in lines
    assert sum("MUL_MAT" in line for line in lines) == 1


def test_a_plan_at_some_sizes_keeps_its_arrows():
    y = gg.exp(gg.tanh(gg.input("x", (gg.dim("rows", 9), 4))))
    plan = gg.compile(y, "numpy", fuse=False).at(rows=3)
    assert "#0 -> (3, 4)" in plan.explain() and "n0_0 -> n1_0" in plan.to_dot()
    page = Page(plan.to_html())
    assert len(page.having("forward")) == 1 and len(page.having("written")) == 2


def test_the_dot_has_each_shown_op_once(plan):
    dot = plan.to_dot()
    assert [dot.count(f'label="{op}\\n') for op in ("TANH", "MUL_MAT", "MUL", "EXP")] == [
        1,
        1,
        2,
        1,
    ]
    assert "6 times, from span 1" in dot


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
def test_graphviz_draws_names_and_refusals_as_they_are(plan):
    drawn = subprocess.run(["dot", "-Tsvg"], input=plan.to_dot().encode(), capture_output=True)
    assert not drawn.stderr
    svg = ElementTree.fromstring(drawn.stdout)
    assert HOSTILE in svg.itertext()
    tooltips = [x.get("{http://www.w3.org/1999/xlink}title", "") for x in svg.iter()]
    assert any(tooltip.endswith(f"no {HOSTILE}") for tooltip in tooltips)


def test_a_plan_without_steps_can_be_drawn():
    plan = gg.compile(gg.input("x", (2,)), "numpy")
    assert plan.to_dot().startswith("digraph")
    assert not Page(plan.to_html()).having("entry")


def test_explain_writes_the_page_to_a_file_or_to_stdout(tmp_path, capsys):
    def explain(*flags):
        with pytest.raises(SystemExit) as end:
            cli.main(["explain", "-m", str(model), "-b", "numpy", *map(str, flags)])
        return end.value.code

    model, _ = tiny.write(tmp_path, "llama")
    assert not explain("--html", tmp_path / "plan.html")
    assert not explain("--html")
    written = (tmp_path / "plan.html").read_text()
    assert written == capsys.readouterr().out
    assert {"PAGED_ATTN", "token_embd.weight"} <= set(Page(written).texts)
    assert "cannot be written" in explain("--html", tmp_path / "missing" / "plan.html")
    assert explain(tmp_path / "plan.html") == 2
    assert not explain("--html", tmp_path / "plan.html")
    (tmp_path / "notes").write_text("mine")
    assert "this exists and is not a page" in explain("--html", tmp_path / "notes")


def test_a_page_is_written_to_a_path_and_replaces_only_a_page(tmp_path):
    plan, path = gg.compile(-gg.input("x", gg.dim("n", 8)), "numpy"), tmp_path / "plan.html"
    plan.to_html(path)
    assert plan.at(n=3).to_html(path) == path.read_text()
    assert len(Page(path.read_text()).having("entry")) == 1 and "n = 3" in path.read_text()
    path.write_text("notes")
    with pytest.raises(gg.FileError):
        plan.to_html(path)
