"""What users have stored with a release opens in every later one. These files may never change."""

import json
from pathlib import Path

import pytest
import torch

from support import needs_torch
from support.declared import module_declaring
from torch_dlpack_ext import load_operators

STORED = Path(__file__).with_name("stored")


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.syspath_prepend(STORED)


def check(model):
    cache = torch.zeros(3, 2)
    assert model(torch.tensor([1.0, 2.0]), cache).tolist() == [-2, 2]
    assert cache.tolist() == [[0, 0], [2, 4], [5, 7]]


@needs_torch("2.13")  # which saved them
@pytest.mark.parametrize(
    ("form", "operator"), [("exported", "double.out"), ("decomposed", "_double_into")]
)
def test_an_exported_program(form, operator):
    import stored_kernels  # noqa: F401

    program = torch.export.load(STORED / f"0.4.0-{form}.pt2")
    assert f"stored.{operator}" in str(program.graph)
    check(program.module())
    check(program.run_decompositions().module())
    check(torch.compile(program.module(), backend="aot_eager", fullgraph=True))
    with pytest.raises(RuntimeError, match="have no gradient"):
        program.module()(torch.ones(2, requires_grad=True), torch.zeros(3, 2))


def test_a_model_that_holds_an_operator():
    check(torch.load(STORED / "0.4.0-model.pt", weights_only=False))


def test_the_declarations_of_a_module():
    """Each is loaded under the name of the one function that the test's module has."""
    declared, schemas = json.loads((STORED / "0.4.0-declarations.json").read_text()), []
    for each in declared["operators"]:
        text = json.dumps(declared | {"operators": [each | {"name": "f"}]})
        operator = load_operators(each["name"], module_declaring(text)).f
        schemas.append(str(operator._opoverload._schema))
    assert schemas == (STORED / "0.4.0-schemas.txt").read_text().splitlines()
