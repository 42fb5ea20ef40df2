"""The loader on Windows' own Python, torch and setuptools, under wine.

The compiler and the library that it makes are stand-ins. All between them is real.
"""

import json
import os
import shutil
import subprocess

import pytest

from tools.cxx import ROOT
from tools.systems.environments import MINGW, WINDOWS, require

STANDINS = ROOT / "tests/systems/standins"
WINE = {
    "WINEPREFIX": str(WINDOWS / "wine"),
    "WINEDEBUG": "-all",
    "KMP_AFFINITY": "disabled",  # wine lacks a function with which OpenMP counts processors
}
OBTAIN = """
import json
from _torch_dlpack_ext import failure, library
try:
    native = library.obtain()
    print(json.dumps({"library": native.__file__, "stack": native.fill_stack()}))
except failure.UnavailableError as error:
    print(json.dumps({"error": str(error)}))
"""


def in_wine(path):
    return "Z:" + str(path).replace("/", "\\")


def python(code, **variables):
    """Its output must be a pipe: under wine, Python fails to start with a file."""
    return subprocess.run(
        ["wine", WINDOWS / "python.exe", "-Wignore", "-c", code],
        env=os.environ | WINE | {"PYTHONPATH": in_wine(ROOT)} | variables,
        input="",
        capture_output=True,
        errors="replace",
    )


def obtain(**variables):
    result = python(OBTAIN, **variables)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout) | {"built": "building the library" in result.stderr}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """On a path with a space, and a letter that the code page lacks."""
    require("wine", MINGW)
    subprocess.run(["wine", "winecfg", "-v", "win10"], env=os.environ | WINE, check=True)
    monkeypatch.setenv("LC_ALL", "C.UTF-8")
    monkeypatch.setenv("TORCH_DLPACK_EXT_CACHE_DIR", in_wine(tmp_path / "Zoé 李"))
    yield tmp_path / "Zoé 李"
    subprocess.run(["wineserver", "--wait"], env=os.environ | WINE, check=True)


@pytest.fixture
def compiler(tmp_path):
    """The variables that make setuptools use the stand-in."""
    key = python("from _torch_dlpack_ext import fingerprint; print(fingerprint.key())").stdout
    mingw = [MINGW, "-O1", "-static"]
    subprocess.run([*mingw, STANDINS / "msvc.cpp", "-o", tmp_path / "cl.exe"], check=True)
    shutil.copy(tmp_path / "cl.exe", tmp_path / "link.exe")
    library = [STANDINS / "library.cpp", WINDOWS / "python312.dll", "-shared"]
    library += [f"-I{WINDOWS / 'include'}", f'-DKEY="{key.strip()}"', "-o", tmp_path / "native.dll"]
    subprocess.run([*mingw, *library], check=True)
    return {
        "DISTUTILS_USE_SDK": "1",
        "WINEPATH": in_wine(tmp_path),
        "STANDIN_LIBRARY": in_wine(tmp_path / "native.dll"),
    }


def test_a_build_gets_its_flags_and_is_published_and_found_again(cache, compiler):
    first, second = obtain(**compiler), obtain()
    assert first.get("library", "").startswith(in_wine(cache)), first
    assert (first["built"], second["built"], second["library"]) == (True, False, first["library"])
    assert 1000 < first["stack"] < 2000  # python.exe has a stack of 2 MB
    left = sorted(path.suffix for path in cache.iterdir() if path.suffix != ".lock")
    assert left == [".log", ".pyd", ".pyd"]
    log = next(cache.glob("*.log")).read_text(errors="replace").splitlines()
    compilations = [line for line in log if line.startswith("standin:") and "/Tp" in line]
    assert len(compilations) == 3
    assert all({"/std:c++20", "/DNOMINMAX", "/MD"} <= set(line.split()) for line in compilations)


def test_a_failed_build_shows_the_compilers_message(compiler):
    message = r"C:\dlx\stream.h(27): error C2236: unexpected token 'struct'"
    assert f"the build failed ({message})" in obtain(**compiler, STANDIN_ERROR=message)["error"]


def test_a_visual_studio_prompt_gets_as_far_as_looking_for_the_compiler():
    """Torch's own build command would stop earlier, and ask for DISTUTILS_USE_SDK."""
    error = obtain(VSCMD_ARG_TGT_ARCH="x64")["error"]
    assert "there is no C++ compiler" in error and "Microsoft's C++ Build Tools" in error
