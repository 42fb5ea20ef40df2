"""The tree keeps the shape that docs/architecture.md shows."""

import ast
import os
import re
from pathlib import Path

import pytest

from tools.cxx import KIT, ROOT

pytestmark = pytest.mark.once
# A part may use only those before it. A file belongs to the longest name that its path starts with.
CPP = """core shapes typed.h dlx.h typed python python.h nanobind nanobind.h tvm_ffi tvm_ffi.h
    libtorch libtorch.h"""
CPP_ORDER = [
    *(f"csrc/include/dlx/{name}" for name in CPP.split()),
    *(f"csrc/table/{name}" for name in ("torch", "convert", "tvm_ffi", "")),
    *(f"csrc/operator/{name}" for name in ("", "kernel", "route", "binding")),
    "csrc/triton",
    "csrc/checker",
    "csrc/module.cpp",
]
OPERATOR = """torch_internals.py compiler_internals.py torch_kernels.py rules.py native_types.pyi
    native.py schema kernels autograd routes defining"""
PYTHON_ORDER = [
    "_torch_dlpack_ext",
    *(f"torch_dlpack_ext/_operator/{name}" for name in (*OPERATOR.split(), "")),
    "torch_dlpack_ext/_triton",
    "torch_dlpack_ext/_accelerate.py",
    "torch_dlpack_ext/_profile",
    "torch_dlpack_ext",
]


def included_by(path):
    for opening, name in re.findall(r'#include (["<])(\S+)[">]', path.read_text()):
        target = Path(os.path.normpath((path.parent if opening == '"' else KIT) / name))
        if target.exists():
            yield target


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            package = path.parents[node.level - 1] if node.level else ROOT
            module = package.joinpath(*(node.module or "").split("."))
            for stem in (module, *(module / each.name for each in node.names)):
                yield from filter(Path.exists, map(stem.with_suffix, (".py", ".pyi")))


@pytest.mark.parametrize(
    ("order", "patterns", "used_by"),
    [
        (CPP_ORDER, ["csrc/**/*.h", "csrc/**/*.cpp"], included_by),
        (PYTHON_ORDER, ["*torch_dlpack_ext/**/*.py*"], imported_by),
    ],
    ids=["C++", "Python"],
)
def test_dependencies_run_one_way(order, patterns, used_by):
    def rank(path):
        return order.index(max((it for it in order if path.is_relative_to(ROOT / it)), key=len))

    files = [path for each in patterns for path in ROOT.glob(each) if path.suffix != ".pyc"]
    edges = [(user, used) for user in files if user.name != "py.typed" for used in used_by(user)]
    assert len(edges) > 200
    assert [f"{user} uses {used}" for user, used in edges if rank(used) > rank(user)] == []


def test_the_kits_top_folder_has_only_the_headers_that_the_manual_shows():
    shown = re.findall(
        r"\(\.\./csrc/include/dlx/(\w+\.h)\)", (ROOT / "docs/reference.md").read_text()
    )
    assert {path.name for path in KIT.glob("dlx/*.h")} == set(shown)


def test_the_operators_cpp_imports_no_module_of_ours():
    text = "".join(path.read_text() for path in ROOT.glob("csrc/operator/**/*.*"))
    assert set(re.findall(r'PyImport_\w+\("([\w.]+)"', text)) == {"torch"}


def test_the_stub_lists_what_each_file_reads_from_a_description():
    listed, read = {}, {}
    stub = (ROOT / "torch_dlpack_ext/_operator/native_types.pyi").read_text()
    for files, body in re.findall(r"^class \w+Spec\(.*\):  # (.*)\n((?: .*\n)+)", stub, re.M):
        for file in files.split():
            listed.setdefault(file, set()).update(re.findall(r"def (\w+)", body))
    readers = r"\.(?:object|optional|flag|number|text|tuple|for_each)\("
    calls = rf'(?:{readers}|CallMethod\(spec.get\(\), )"(\w+)"'
    for path in ROOT.glob("csrc/operator/**/*.*"):
        if names := set(re.findall(calls, path.read_text())):
            read[path.relative_to(ROOT / "csrc/operator").as_posix()] = names
    assert {file: names - listed.get(file, set()) for file, names in read.items()} == {
        file: set() for file in listed
    }
    assert set().union(*listed.values()) == set().union(*read.values())
