"""What loading costs: the hook inside `import torch`, and a cold build."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

from tools import cxx

from .timing import Row, compare

HOOK_LIMIT_MS = 12
_TIME_HOOK = """
import time, torch
from importlib.metadata import entry_points
(hook,) = entry_points(group="torch.backends", name="torch_dlpack_ext")
start = time.perf_counter()
hook.load()()
spent = time.perf_counter() - start
from _torch_dlpack_ext import library
assert library.loaded
print(spent * 1000)
"""


def hook_ms() -> float:
    environment = {**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    command = [sys.executable, "-c", _TIME_HOOK]
    return statistics.median(
        float(subprocess.check_output(command, env=environment)) for _ in range(9)
    )


def _seconds(*arguments: str) -> float:
    """The last argument is a fresh output folder."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        subprocess.run([sys.executable, *arguments, folder], check=True, capture_output=True)
        return time.perf_counter() - start


def run() -> dict[str, list[Row]]:
    script = cxx.package_dir("tvm_ffi") / "utils/_build_optional_torch_c_dlpack.py"
    row = compare(
        "cold build",
        lambda: _seconds("-m", "_torch_dlpack_ext.compile"),
        lambda: _seconds(str(script), "--output-dir"),
        floor=1.6,
        rounds=3,
    )
    row.unit = "s"
    return {"Building, against tvm-ffi's add-on": [row]}
