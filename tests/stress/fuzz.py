"""Builds and runs the fuzzer. Usage: fuzz.py RUNS."""

import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from tools import cxx

sources = sorted((cxx.ROOT / "csrc/table/torch").rglob("*.cpp"))
python_dir = sysconfig.get_config_var("LIBDIR")
flags = [
    *cxx.torch_flags(),
    *(f"-include{source}" for source in sources),
    "-O1",
    "-fsanitize=fuzzer,address,undefined",
    "-fno-sanitize-recover=all",
    f"-L{python_dir}",
    f"-lpython{sysconfig.get_config_var('LDVERSION')}",
    f"-Wl,-rpath,{python_dir}:{cxx.package_dir('torch') / 'lib'}",
]
fuzzer = cxx.build([Path(__file__).parent.parent / "native/fuzz.cpp"], flags, "clang++")
with tempfile.TemporaryDirectory() as corpus:
    options = [
        f"-runs={sys.argv[1]}",
        "-seed=1",
        "-max_len=256",
        "-verbosity=0",
        "-print_funcs=0",
        "-print_final_stats=1",
    ]
    sys.exit(
        subprocess.call([*cxx.sanitized_command(fuzzer), *options, corpus], cwd=cxx.ROOT / "build")
    )
