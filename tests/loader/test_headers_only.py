"""Asking for the kit's headers never starts a build, and every other import still does."""

import pytest

from torch_dlpack_ext import _importer

ONLY_HEADERS = [
    "import torch_dlpack_ext; print(torch_dlpack_ext.get_include())",
    "from torch_dlpack_ext import get_include",
    "from torch_dlpack_ext import __version__, get_include as kit",
    "import torch_dlpack_ext as ours\ndef flags(): return [ours.get_include()]",
    "def flags():\n import torch_dlpack_ext as ours; return ours.get_include()\nflags()",
    "print(__import__('torch_dlpack_ext').get_include())",
    "import importlib; importlib.import_module('torch_dlpack_ext').get_include()",
    "from torch_dlpack_ext import get_include\nfrom shutil import copy as install\nstatus = 0",
    "".join(f"n{i} = 0\n" for i in range(300)) + "import torch_dlpack_ext as t; t.get_include()",
]
MORE = [
    "import torch_dlpack_ext",
    "import torch_dlpack_ext; torch_dlpack_ext.__version__",
    "import torch_dlpack_ext\ndef flags(numpy): return numpy.get_include()",
    "from torch_dlpack_ext import custom_op, get_include",
    "from torch_dlpack_ext import *; get_include()",
    "import torch_dlpack_ext as t; t.get_include()\ndef convert(x): return t.from_dlpack(x)",
    "from torch_dlpack_ext.conformance import check\nfrom torch_dlpack_ext import get_include",
]


def test_each_way_to_write_the_import(monkeypatch):
    verdicts = {}
    for source in ONLY_HEADERS + MORE:
        code = compile(source, "setup.py", "exec")
        monkeypatch.setattr(_importer, "_importing_code", lambda code=code: code)
        verdicts[source] = _importer.wants_only_headers()
    assert [source for source, verdict in verdicts.items() if verdict] == ONLY_HEADERS


@pytest.mark.once
def test_with_an_empty_cache(installation):
    script = installation.root / "setup.py"
    script.write_text("from torch_dlpack_ext import get_include\nprint(get_include())")
    for arguments, folder in (
        (["-c", ONLY_HEADERS[0]], "include"),
        (["-c", f"{ONLY_HEADERS[6].replace('; ', '; print(')})"], "include"),
        ([script], "include"),
        (["-m", "torch_dlpack_ext", "includes"], "include"),
        (["-m", "torch_dlpack_ext", "cmakedir"], "cmake"),
    ):
        result = installation.python(*arguments)
        assert str(installation.sources / "csrc" / folder) in result.stdout
        assert (result.stderr, installation.cache.exists()) == ("", False)


@pytest.mark.once
def test_a_ready_library_is_still_attached(installation):
    installation.fill_cache()
    code = f"{ONLY_HEADERS[1]}; import torch; torch.Tensor.__c_dlpack_exchange_api__"
    assert installation.python("-c", code, TORCH_DEVICE_BACKEND_AUTOLOAD=0).stderr == ""


@pytest.mark.once
def test_the_first_operator_makes_up_for_the_build(installation):
    (installation.sources / "jit.py").write_text(ONLY_HEADERS[1])
    code = (
        "import jit, torch_dlpack_ext as ours; print(ours.status().active)\n"
        "ours.custom_op('my::op', lambda x: None, mutates_args=(), schema='(Tensor x) -> ()')\n"
        "print(ours.status().active)"
    )
    assert installation.python("-c", code).stdout == "False\nTrue\n"
