"""The headers beside the official dlpack.h: torch's copy (0.8, 1.0 or 1.3), and tvm-ffi's."""

import os
import re
import shutil
import sys

import numpy as np
import pytest
import torch

from support import NATIVE, run
from support.extras import release, require_program
from tools import cxx

HEADERS = sorted(str(path.relative_to(cxx.KIT)) for path in cxx.KIT.rglob("*.h"))
EXAMPLES = cxx.ROOT / "examples/kit"
TORCH_COPY = cxx.torch_include_dir() / "ATen/dlpack.h"
LATEST_COPY = next(cxx.package_dir("tvm_ffi").rglob("dlpack/dlpack.h"))
LATEST_FLAG = f"-isystem{LATEST_COPY.parent.parent}"
# With no copy of dlpack.h, and no torch.
ALONE = ["-std=c++17", f"-I{cxx.KIT}"]
WITH_PYTHON = [*ALONE, f"-isystem{cxx.PYTHON_INCLUDE}"]
TVM_FFI = [flag for flag in cxx.tvm_ffi_flags() if flag.startswith("-isystem")]


# Other tests compile the kit with g++.
@pytest.fixture(params=[pytest.param("g++", marks=pytest.mark.slow), "clang++"])
def check_syntax(request, tmp_path):
    require_program(request.param)

    def check(includes, flags):
        source = tmp_path / "unit.cpp"
        source.write_text("".join(f'#include "{path}"\n' for path in includes))
        strict = ["-fsyntax-only", "-Wall", "-Wextra", "-Werror"]
        return run(request.param, source, *strict, *flags, LD_PRELOAD=None).stderr

    return check


@pytest.mark.slow
def test_each_header_alone(check_syntax):
    """Those for libtorch take half a minute each, so only test_libtorch.py compiles them."""
    assert len(HEADERS) > 20
    for header in (each for each in HEADERS if "libtorch" not in each):
        flags = WITH_PYTHON if "python" in header else ALONE
        flags = [*ALONE, *TVM_FFI] if "tvm_ffi" in header else flags
        flags = cxx.nanobind_flags() if "nanobind" in header else flags
        assert check_syntax([header], flags) == ""


# What <windows.h> defines that a program might use as a name.
WINDOWS_WORDS = """interface small near far hyper pascal cdecl IN OUT OPTIONAL CONST VOID TRUE FALSE
    ERROR DELETE IGNORE INFINITE ABSOLUTE RELATIVE TRANSPARENT OPAQUE STRICT PURE THIS NEAR FAR
    CALLBACK DIFFERENCE Yield GetObject GetMessage SendMessage LoadLibrary CreateFile"""


@pytest.mark.once
def test_the_headers_compile_after_the_macros_of_windows(tmp_path):
    """Other libraries' headers come first, since those that Windows has are made for it."""
    texts = {each: (cxx.KIT / each).read_text() for each in HEADERS}
    code = re.sub(r'//.*|"(?:\\.|[^"\\\n])*"', "", "".join(texts.values()))
    assert re.findall(rf"\b(?:{'|'.join(WINDOWS_WORDS.split())})\b|\b(?:min|max) *\(", code) == []
    ours = [each for each in HEADERS if "libtorch" not in each]
    others = {it for each in ours for it in re.findall(r"#include (<.*>)", texts[each])}
    lines = [
        f"#include {each}" for each in ("<Python.h>", "<nanobind/nanobind.h>", *sorted(others))
    ]
    lines += [f"#define {word} @" for word in (*WINDOWS_WORDS.split(), "min(a, b)", "max(a, b)")]
    (source := tmp_path / "unit.cpp").write_text(
        "\n".join([*lines, *(f"#include <{each}>" for each in ours)])
    )
    run("g++", source, "-fsyntax-only", *cxx.nanobind_flags(), *TVM_FFI, LD_PRELOAD=None)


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
    assert run(cxx.build(source, [*ALONE, f"-include{TORCH_COPY}"])).stdout == official
    assert run(cxx.build(source, ALONE)).stdout == official


@pytest.mark.once
def test_the_official_header_may_follow_the_kits_own_types(check_syntax):
    assert check_syntax(["dlx/python.h", LATEST_COPY, EXAMPLES / "axpb.cpp"], WITH_PYTHON) == ""


def official_names(header):
    """Its macros, and the names of its types and enumerators."""
    text = re.sub(r"/\*.*?\*/|//[^\n]*", "", header.read_text(), flags=re.S)
    macros = set(re.findall(r"#define (\w+)", text))
    words = set(re.findall(r"\b(?:kDL|DL)\w+", re.sub(r"(?m)^#.*", "", text)))
    return macros, words - macros


@pytest.mark.parametrize("flags", [[], cxx.kit_flags()], ids=["alone", "beside torch"])
def test_a_vendored_header_after_the_kit_loses_no_name(check_syntax, flags, tmp_path):
    macros, names = official_names(LATEST_COPY)
    assert {"DLPACK_DLL", "DLPackManagedTensorAllocator", "kDLTPUHost"} <= macros | names
    lines = [f"#ifndef {macro}\n#error {macro}\n#endif" for macro in macros]
    lines += [f"namespace check {{ using ::{name}; }}" for name in names]
    (user := tmp_path / "user.h").write_text("\n".join(lines))
    assert check_syntax(["dlx/dlx.h", LATEST_COPY, user], [*ALONE, *flags]) == ""


@pytest.mark.once
def test_every_enumerator_has_its_official_value(tmp_path):
    names = sorted(name for name in official_names(LATEST_COPY)[1] if name.startswith("k"))
    prints = "".join(f'std::printf("{name} %d\\n", int({name}));' for name in names)
    (source := tmp_path / "values.cpp").write_text(f"#include <cstdio>\nint main() {{ {prints} }}")
    ours, official = (
        run(cxx.build([source], [*ALONE, f"-include{header}"])).stdout
        for header in (cxx.KIT / "dlx/core/abi.h", LATEST_COPY)
    )
    assert ours == official and "kDLBcomplex 18" in ours


@pytest.mark.once
@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_an_old_nanobind_gives_one_error(compiler):
    require_program(compiler)
    old = release("nanobind==2.15.0") / "nanobind/include"
    command = [compiler, cxx.ROOT / "examples/typed/rmsnorm.cpp", "-fsyntax-only", *WITH_PYTHON]
    output = run(*command, f"-isystem{old}", check=False, LD_PRELOAD=None).stderr
    (error,) = re.findall(r"error: .*", output)
    assert "needs nanobind 3.1 or later" in error


@pytest.mark.slow
def test_the_stable_abi():
    flags = [*WITH_PYTHON, "-DPy_LIMITED_API=0x030B0000", "-O0", "-Wall", "-Wextra", "-Werror"]
    axpb, array = (cxx.module(EXAMPLES / f"{name}.cpp", flags) for name in ("axpb", "tiny_array"))
    for x in (torch.arange(3.0), np.arange(3, dtype="f"), array.Array(1, 3)):
        y = axpb.axpb(2, x, 1)
        assert (type(y), np.from_dlpack(y).flatten().tolist()) == (type(x), [1, 3, 5])
    with pytest.raises(TypeError, match="got list;"):
        axpb.axpb(2, [1.0], 1)


DANGLING = [
    "View v = call.borrow(a); use(v);",
    "View v(call.borrow(a)); use(v);",
    "View v = kept.view(); v = call.borrow(a); use(v);",
    "View v = take(a).view(); use(v);",
    "ValidView v = take(a).valid_view(); use(v);",
    "const auto v = take(a).view(); count(v.size(0));",
    "const auto v = take(a).view(); count(*v.data<const int>());",
    "Extents s = call.borrow(a).shape(); count(s[0]);",
    "const auto s = call.borrow(a).strides(); count(s[0]);",
    "const auto s = take(a).view().shape(); count(s[0]);",
    "for (const int64_t size : take(a).view().shape()) count(size);",
]
SOUND = [
    "use(call.borrow(a)); use(take(a).view()); use(take(a).valid_view());",
    "count(take(a).view().shape()[0] + take(a).view().size(0) + call.borrow(a).shape()[0]);",
    "Borrow b = call.borrow(a); View v = b; Extents s = b.shape(); use(v); count(s[0]);",
    "Borrow b = call.borrow(a); Borrow moved = std::move(b); use(moved);",
    "const auto v = kept.view(); const auto s = kept.view().shape(); count(v.rank() + s[0]);",
    "call.allocate(call.borrow(a).shape(), dtype_of<float>, kCpu);",
    "Builder(0, 1).shape(call.borrow(a).shape()).borrowed_strides(kept.view().strides());",
]


@pytest.mark.once
@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_keeping_a_view_of_a_temporary_draws_a_warning(compiler, tmp_path):
    require_program(compiler)
    lines = [
        "#include <dlx/python.h>",
        "using namespace dlx; using namespace python; void use(const View&); void count(int64_t);",
        *(
            f"void f{at}(const Call& call, PyObject* a, const Tensor& kept) {{ {body} }}"
            for at, body in enumerate(DANGLING + SOUND)
        ),
    ]
    (source := tmp_path / "unit.cpp").write_text("\n".join(lines))
    output = run(compiler, source, "-fsyntax-only", *WITH_PYTHON, LD_PRELOAD=None).stderr
    warned = set(re.findall(r"^(.*?):(\d+):\d+: warning: .*outlives", output, re.M))
    assert warned == {(str(source), str(3 + at)) for at in range(len(DANGLING))}
    run(compiler, source, "-fsyntax-only", "-Werror", "-DDLX_NO_DANGLING_WARNINGS", *WITH_PYTHON)


@pytest.mark.once
def test_only_the_kit_names_its_details():
    private = re.compile(r"(?<!::)\b(?:(?:dlx|python|py)::)*detail\b\s*(?:::|=|;)")
    sources = [
        path
        for folder in ("csrc", "examples", "benchmarks", "tests")
        for path in (cxx.ROOT / folder).rglob("*")
        if path.suffix in (".h", ".cpp", ".cu") and not path.is_relative_to(cxx.KIT)
    ]
    assert private.search("dlx::python::detail::request") and len(sources) > 50
    assert [path for path in sources if private.search(path.read_text())] == []


def test_no_two_layers_have_a_header_of_one_name():
    names = [path.name for path in (cxx.ROOT / "csrc").rglob("*.h")]
    assert len(names) == len(set(names))


@pytest.mark.once
def test_two_versions_share_a_process(tmp_path):
    later = shutil.copytree(cxx.KIT / "dlx", tmp_path / "dlx")
    for name, old, new in (
        ("core/config.h", "#define DLX_VERSION_MINOR ", "#define DLX_VERSION_MINOR 9"),
        ("core/tensor.h", "  void* managed_ =", "  char moved_[24] = {};\n  void* managed_ ="),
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
