"""An operator is pickled by its name, and looks like its function."""

import inspect
import io
import pickle
import pydoc

import pytest
import torch
from torch import Tensor

from support import run_python
from support.operators import define

MODULE = """
import torch, torch_dlpack_ext

def make():
    @torch_dlpack_ext.custom_op("stored::double", mutates_args=["out"], outputs={"out": "x"})
    def double(out: torch.Tensor, x: torch.Tensor) -> None:
        out.copy_(x * 2)
    return double

double = make()
"""
# As version 0.4.0 writes it. Every later release must load it.
STORED = b"ctorch_dlpack_ext\n_unpickle_operator\n(Vstored::double\nVmy_kernels\ntR."


def test_a_module_that_holds_one_is_saved_and_loaded():
    model = torch.nn.Linear(1, 1)
    model.operator = define(torch.neg, schema="(Tensor x) -> Tensor")
    torch.save(model, file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=False).operator is model.operator


def test_another_process_imports_the_module_that_defines_it(tmp_path, monkeypatch):
    (tmp_path / "my_kernels.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    assert pickle.loads(STORED)(torch.ones(1)).item() == 2
    written = pickle.dumps(pickle.loads(STORED))
    code = f"import pickle, torch; print(pickle.loads({written})(torch.ones(1)).item())"
    assert run_python(code, cwd=tmp_path).stdout == "2.0\n"


@pytest.mark.parametrize(
    ("module", "words"),
    [(b"my_kernels", "import my_kernels"), (b"json", "import json"), (b"__main__", "to a module")],
)
def test_the_error_says_what_to_import(module, words):
    with pytest.raises(ImportError, match=f"stored::double is not defined .*{words}"):
        pickle.loads(STORED.replace(b"my_kernels", module))


def test_it_keeps_its_docstring_and_its_signature():
    def scale(out: Tensor, x: Tensor, factor: float = 2.0) -> None:
        """Scales a tensor."""

    plain = define(scale, mutates_args=["out"])
    assert inspect.signature(plain) == inspect.signature(scale)
    assert inspect.getdoc(plain) == "Scales a tensor." and "Scales a" in pydoc.render_doc(plain)
    allocating = define(scale, mutates_args=["out"], outputs={"out": "x"})
    assert str(inspect.signature(allocating)).replace("torch.", "") == (
        "(x: Tensor, factor: float = 2.0, *, out: Tensor | None = None) -> Tensor"
    )
    assert (
        str(inspect.signature(define(print, schema="(Tensor x, *, int n=1) -> ()")))
        == "(x, *, n=1)"
    )
