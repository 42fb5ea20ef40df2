"""Build with `pip install --no-build-isolation .` where torch_dlpack_ext is installed."""

import shlex
import subprocess
import sys

from setuptools import Extension, setup

includes = subprocess.check_output(
    [sys.executable, "-m", "torch_dlpack_ext", "includes"], text=True
)
flags = ["/std:c++17" if sys.platform == "win32" else "-std=c++17", *shlex.split(includes)]
modules = [Extension(n, [f"{n}.cpp"], extra_compile_args=flags) for n in ("axpb", "tiny_array")]
setup(name="dlx-examples", ext_modules=modules)
