import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree


def compare_gpu(pytestconfig, *arguments):
    script = pytestconfig.rootpath / "benchmarks" / "compare_gpu.py"
    return subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True)


def test_stored_results_give_a_table_and_a_chart_despite_a_failed_row(pytestconfig, tmp_path):
    stored = Path(__file__).with_name("compare-gpu-1.json")
    done = compare_gpu(pytestconfig, "--read", stored, "--svg", tmp_path / "chart.svg")
    assert done.returncode == 1
    assert "| a f16 tg128 | 1,200 | 400 | 3.00 | 75% | 2e-07 | 1.05 |" in done.stdout
    assert "a f16 pp512 FAILED: status 1" in done.stdout
    assert "9.0 s with an empty kernel cache, and 2.0 s" in done.stdout
    *_, ours, peer = ElementTree.parse(tmp_path / "chart.svg").findall("{*}rect")
    assert round(float(ours.get("width")) / float(peer.get("width")), 2) == 3


def test_a_row_whose_process_fails_does_not_stop_the_next(pytestconfig, tmp_path):
    for kind in ("q8_0", "q4_0"):
        (tmp_path / f"rwkv7-1.5b-{kind}.gguf").write_bytes(b"GGUF")
    done = compare_gpu(pytestconfig, "-b", "numpy", "--rows", r"1\.5b q", "--models", tmp_path)
    assert done.returncode == 1
    assert done.stdout.count("FAILED: status 1: ggpy.errors.FileError") == 2
