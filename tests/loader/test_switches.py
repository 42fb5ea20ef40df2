"""The environment variables that are on or off."""

import re

import pytest

from _torch_dlpack_ext import settings
from support import run_python
from tools import cxx
from torch_dlpack_ext import install, status, uninstall

pytestmark = pytest.mark.once
SWITCHES = re.findall(
    r"^\| `(\w+)` \| A switch \|", (cxx.ROOT / "docs/install.md").read_text(), re.M
)


def test_the_manual_lists_every_switch():
    assert sorted(SWITCHES) == sorted(settings._SWITCHES)


def test_usual_spellings(monkeypatch):
    for is_on, values in (
        (True, ["1", "true", "True", "TRUE", "yes", "Y", "On", " 1\n"]),
        (False, ["0", "false", "False", "NO", "n", "oFF", ""]),
    ):
        for value in values:
            uninstall()
            monkeypatch.setenv("TORCH_DLPACK_EXT_DISABLE", value)
            state = install()
            assert (state.active, state.caution) == (not is_on, None)
            assert state.reason == (f"TORCH_DLPACK_EXT_DISABLE={value} is set" if is_on else None)


@pytest.mark.parametrize("switch", SWITCHES)
def test_a_value_that_cannot_be_read_is_named_and_ignored(switch, monkeypatch):
    monkeypatch.setenv(f"TORCH_DLPACK_EXT_{switch}", "ture")
    words = f"'TORCH_DLPACK_EXT_{switch}=ture' is neither on nor off"
    assert words in status().caution
    with pytest.warns(RuntimeWarning, match=words):
        state = install()
    assert (state.active, state.protocol) == (True, True)


def test_only_an_explicit_import_complains():
    code = """
        import sys, torch
        print(type(vars(torch.Tensor)["__dlpack__"]).__name__, file=sys.stderr)
        import torch_dlpack_ext
    """
    said = run_python(code, TORCH_DLPACK_EXT_PROTOCOL="yes", TORCH_DLPACK_EXT_DISABLE=2).stderr
    assert said.startswith(
        "native_method\n<string>:4: RuntimeWarning: 'TORCH_DLPACK_EXT_DISABLE=2'"
    )
