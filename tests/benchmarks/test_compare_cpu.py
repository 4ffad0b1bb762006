import subprocess
import sys

import pytest


@pytest.mark.skipif(sys.platform == "win32", reason="it asks wait4 for the peak memory")
def test_a_small_model_gives_the_tables_that_need_no_peer(pytestconfig, shared):
    script = pytestconfig.rootpath / "benchmarks" / "compare_cpu.py"
    command = [sys.executable, script, shared / "models" / "gguf" / "llama.gguf", "-t", "1"]
    refused = subprocess.run(command, capture_output=True, text=True)
    assert "the speed table needs --llama-bench" in refused.stderr
    command += ["-p", "0", "-n", "2", "--only", "memory", "--only", "call"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    (memory,) = (line.split(" | ") for line in done.stdout.splitlines() if "| llama" in line)
    assert memory[1] == "1" and 30 < int(memory[2]) < 301
    assert " us |" in done.stdout
