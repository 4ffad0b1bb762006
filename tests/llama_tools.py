"""llama.cpp's programs, from the folder that GGPY_LLAMA_BIN names."""

import os
import subprocess
from pathlib import Path

import pytest


def run(program, *arguments):
    """Returns stdout and stderr."""
    path = Path(os.environ.get("GGPY_LLAMA_BIN", "")).absolute() / program
    if not path.exists():
        pytest.skip(f"no {program}; set GGPY_LLAMA_BIN to the folder of llama.cpp's programs")
    command = [path, *map(str, arguments)]
    # Vulkan's validation layers, which our tests switch on, would write to stdout.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("VK_")}
    result = subprocess.run(
        command, capture_output=True, text=True, errors="replace", timeout=900, env=environment
    )
    assert result.returncode == 0, result.stderr[-2000:]
    return result.stdout, result.stderr
