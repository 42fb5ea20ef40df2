"""The headers beside the official dlpack.h: torch's copy (0.8, 1.0 or 1.3), and tvm-ffi's."""

import os
import shutil
import sys

import pytest
import torch

from support import NATIVE, run
from tools import cxx

HEADERS = sorted(str(path.relative_to(cxx.KIT)) for path in cxx.KIT.rglob("*.h"))
EXAMPLES = cxx.ROOT / "examples/kit"
TORCH_COPY = cxx.torch_include_dir() / "ATen/dlpack.h"
LATEST_COPY = next(cxx.package_dir("tvm_ffi").rglob("dlpack/dlpack.h"))
LATEST_FLAG = f"-isystem{LATEST_COPY.parent.parent}"


@pytest.fixture(params=["g++", "clang++"])
def check_syntax(request, tmp_path):
    if not shutil.which(request.param):
        pytest.skip(f"{request.param} is not installed")

    def check(includes, flags):
        source = tmp_path / "unit.cpp"
        source.write_text("".join(f'#include "{path}"\n' for path in includes))
        strict = ["-fsyntax-only", "-Wall", "-Wextra", "-Werror"]
        return run(request.param, source, *strict, *flags, LD_PRELOAD=None).stderr

    return check


@pytest.mark.once
def test_each_header_alone(check_syntax):
    assert len(HEADERS) > 20
    without_python = [flag for flag in cxx.kit_flags() if flag != f"-isystem{cxx.PYTHON_INCLUDE}"]
    for header in HEADERS:
        flags = cxx.kit_flags() if "python" in header else without_python
        assert check_syntax([header], flags) == ""


@pytest.mark.parametrize(
    ("includes", "flags"),
    [
        ([TORCH_COPY, "dlx/python.h", LATEST_COPY], [LATEST_FLAG]),
        (["dlx/python.h", TORCH_COPY, LATEST_COPY], []),
        ([LATEST_COPY, "dlx/python.h", TORCH_COPY], []),
        (["dlx/python.h", LATEST_COPY, TORCH_COPY], [LATEST_FLAG]),
    ],
    ids=["torch's first", "torch's after", "latest first", "latest after"],
)
def test_either_order(check_syntax, includes, flags):
    # The example instantiates the templates.
    assert check_syntax([*includes, EXAMPLES / "tiny_array.cpp"], [*cxx.kit_flags(), *flags]) == ""


def test_layout_is_the_official_one():
    source = [NATIVE / "abi_layout.cpp"]
    official = run(cxx.build(source, ["-DOFFICIAL", LATEST_FLAG])).stdout
    assert "DLPackExchangeAPI.current_work_stream 48 of 56" in official
    assert run(cxx.build(source, cxx.kit_flags())).stdout == official


@pytest.mark.once
def test_two_versions_share_a_process(tmp_path):
    later = shutil.copytree(cxx.KIT / "dlx", tmp_path / "dlx")
    for name, old, new in (
        ("config.h", "#define DLX_VERSION_MINOR ", "#define DLX_VERSION_MINOR 9"),
        ("tensor.h", "  void* managed_ =", "  char moved_[24] = {};\n  void* managed_ ="),
    ):
        text = (later / name).read_text()
        assert old in text
        (later / name).write_text(text.replace(old, new))
    # Nothing inlined or hidden, and all symbols global: any common name would be mixed up.
    sys.setdlopenflags(os.RTLD_NOW | os.RTLD_GLOBAL)
    flags = [*cxx.kit_flags(), "-O0"]
    array = cxx.module(EXAMPLES / "tiny_array.cpp", flags).Array(1, 3)
    axpb = cxx.module(EXAMPLES / "axpb.cpp", [f"-I{tmp_path}", *flags]).axpb
    assert torch.from_dlpack(axpb(2, array, 1)).tolist() == [[1, 3, 5]]
