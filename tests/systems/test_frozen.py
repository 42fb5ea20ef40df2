"""Apps that PyInstaller has frozen. Each freeze copies torch, and takes minutes."""

import json
import os
import shutil
import subprocess
import sys

import pytest

# It imports only torch in a way that PyInstaller can see.
APP = """
import importlib, json, sys, warnings
import torch

seen = {"hook": hasattr(torch.Tensor, "__c_dlpack_exchange_api__")}
with warnings.catch_warnings(record=True) as caught:
    ours = importlib.import_module(sys.argv[1])

@ours.custom_op("app::double", mutates_args=())
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2

x = torch.from_dlpack(torch.ones(2))
assert double(x).tolist() == [2, 2]
state = ours.status()
seen |= {"active": state.active, "library": state.library, "operators": state.operators}
print(json.dumps(seen | {"version": ours.__version__, "warned": [str(w.message) for w in caught]}))
"""


def start(app, **variables):
    """With no compiler, and an empty cache."""
    bare = {"PATH": "", "TORCH_DLPACK_EXT_CACHE_DIR": str(app.parent / "cache")}
    return json.loads(subprocess.check_output([app, "torch_dlpack_ext"], env=bare | variables))


def freeze(folder, *flags):
    (folder / "app.py").write_text(APP)
    command = [sys.executable, "-m", "PyInstaller", "--log-level=ERROR", *flags, "app.py"]
    subprocess.run(command, check=True, cwd=folder, env=os.environ | {"PYTHONPATH": ""})


@pytest.mark.parametrize("flags", [[], ["--collect-all=torch_dlpack_ext"]], ids=["bare", "all"])
def test_a_frozen_app_has_the_table(tmp_path, flags):
    freeze(tmp_path, *flags)
    folder = (tmp_path / "dist/app").rename(tmp_path / "moved")
    app = folder / "app"
    (library,) = folder.glob("**/_torch_dlpack_ext/lib/frozen/*")

    seen = start(app)
    assert seen.pop("version") != "0+unknown"
    expected = {"hook": True, "active": True, "operators": None, "warned": []}
    assert seen == expected | {"library": str(library)}
    assert not start(app, TORCH_DLPACK_EXT_DISABLE="1")["hook"]

    # Stripping changes the file, as signing does on macOS.
    subprocess.run(["strip", library], check=True)
    assert start(app)["active"]

    shutil.rmtree(library.parent)
    seen = start(app)
    assert not seen["active"]
    assert "freeze it again" in seen["warned"][0]
    shutil.rmtree(folder)


def test_so_has_an_app_in_one_file(tmp_path):
    freeze(tmp_path, "--onefile")
    seen = start(tmp_path / "dist/app")
    assert (seen["hook"], seen["active"], seen["warned"]) == (True, True, [])
