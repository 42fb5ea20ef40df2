"""docs/library.md as written: a kernel library's wheel, and a C++ program that runs its model."""

import os
import re
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

from support import run
from tools import cxx

pytestmark = pytest.mark.once
BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (cxx.ROOT / "docs/library.md").read_text(), re.S)


def test_the_pages_excerpts_are_from_the_examples():
    folders = [cxx.ROOT / "examples" / name for name in ("library", "runner")]
    files = [p for each in folders for p in each.rglob("*") if p.suffix in (".py", ".txt", ".toml")]
    excerpts = [text for language, text in BLOCKS if language in ("py", "cmake", "toml")]
    assert len(excerpts) > 4
    for text in excerpts:
        assert any(text.strip() in path.read_text() for path in files), text


@pytest.mark.slow
def test_from_a_kernel_to_a_program_without_python(fresh, installation, tmp_path):
    fresh.pip_install(fresh.distribution("wheel"))
    shutil.rmtree(installation.sources)
    folder = shutil.copytree(cxx.ROOT / "examples", tmp_path / "examples")
    variables = installation.variables | {
        "PATH": f"{fresh.python.parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": None,
        "CXX": None,
        "SKBUILD_CMAKE_BUILD_TYPE": "None",  # it compiles faster
    }
    output = None
    for language, text in BLOCKS:
        if language == "bash":
            output = run("bash", "-ec", text, cwd=folder, **variables).stdout
        elif language == "text":
            assert output == text
    ours, eager = (np.loadtxt(folder / name) for name in ("cpp.txt", "eager.txt"))
    assert ours.shape == (5 * 50,) and eager.std() > 0.5
    np.testing.assert_allclose(ours, eager, atol=1e-4)

    with zipfile.ZipFile(folder / "llama.pt2") as package:
        graph = b"".join(package.read(name) for name in package.namelist() if "json" in name)
    assert set(re.findall(rb"llama_kernels::(\w+)", graph)) == {b"rmsnorm", b"silu", b"rotary_"}

    # The dynamic linker reports each library that the process loads, also after its start.
    command = [folder / "build/run", fresh.site / "llama_kernels/kernels.so", "llama.pt2", *"31415"]
    report = run(*command, cwd=folder, LD_DEBUG="files", PATH="").stderr
    loaded = {Path(name).name for name in re.findall(r"file=(\S+)", report)}
    assert {"kernels.so", "libtorch_cpu.so", "libtvm_ffi.so"} <= loaded
    assert [name for name in loaded if "python" in name] == []
    assert " Py" not in run("nm", command[0]).stdout
