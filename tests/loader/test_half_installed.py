"""Whatever is left of an install, `import torch` works and prints nothing."""

import os
import shutil
from subprocess import PIPE, STDOUT, Popen

import pytest

from support import STOCK_OWNER, environment
from support.installation import ENTRY_POINT

pytestmark = pytest.mark.once

# Torch is imported once. Each request then runs torch's own loading of entry points in a child.
PROBE = """
import os, sys, torch
for _ in sys.stdin:
    if os.fork() == 0:
        try:
            torch._import_device_backends()
            print(hasattr(torch.Tensor, "__c_dlpack_exchange_api__"), flush=True)
        except BaseException as error:
            print(repr(error.__cause__), flush=True)
        os._exit(0)
    os.wait()
"""
# Runs pip, and at each of its file operations asks what would be left if it were killed there.
WATCHED_PIP = f"""
import os, runpy, sys
site, moments = sys.argv.pop(1), set()
def watch(event, arguments):
    if event in ("open", "os.rename", "os.remove") and site in str(arguments):
        folders = [name for name in os.listdir(site) if name.startswith("torch_dlpack_ext-")]
        is_named = any(os.path.exists(f"{{site}}/{{name}}/entry_points.txt") for name in folders)
        moments.add((is_named, os.path.exists(f"{{site}}/{ENTRY_POINT}")))
sys.addaudithook(watch)
try:
    runpy.run_module("pip", run_name="__main__")
finally:
    print(sorted(moments))
"""


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()


DAMAGES = {
    "removed": remove,
    "emptied": lambda path: path.write_bytes(b""),
    "cut short": lambda path: os.truncate(path, path.stat().st_size // 2),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
}


def assert_torch_imports(fresh, **changes):
    code = "import torch; print(hasattr(torch.Tensor, '__c_dlpack_exchange_api__'))"
    result = fresh.run("-c", code, **changes)
    assert (result.stdout, result.stderr) == ("False\n", "")


@pytest.mark.slow
def test_an_editable_install_whose_clone_is_gone(fresh, installation):
    fresh.pip_install("--editable", installation.sources)
    fresh.assert_compiled_during_install(installation.sources)
    installation.sources.rename(installation.root / "moved")
    assert_torch_imports(fresh)
    assert_torch_imports(fresh, TORCH_DLPACK_EXT_DISABLE=1)


@pytest.mark.slow
def test_damage_to_each_installed_file_and_a_killed_pip(fresh, installation):
    def pip(*arguments):
        moments = fresh.run("-c", WATCHED_PIP, fresh.site, *arguments).stdout.splitlines()[-1]
        assert "(False, True)" in moments and "(True, False)" not in moments

    pip("install", "--no-compile", installation.sources)
    package, backup = fresh.site / "_torch_dlpack_ext", installation.root / "backup"
    files = [*package.glob("*.*"), *package.glob("lib/*")]
    folders = [package, package / "lib", package / "csrc", fresh.site / "torch_dlpack_ext"]
    cases = [(path, damage) for path in files for damage in DAMAGES]
    cases += [(path, "removed") for path in folders] + [(fresh.site / ENTRY_POINT, "emptied")]
    changes = installation.variables | {"PYTHONPATH": None, "TORCH_DEVICE_BACKEND_AUTOLOAD": 0}
    pipes = {"stdin": PIPE, "stdout": PIPE, "stderr": STDOUT, "text": True}
    command = [fresh.python, "-B", "-c", PROBE]
    with Popen(command, env=environment(**changes), cwd="/", **pipes) as probe:

        def attaches():
            print(file=probe.stdin, flush=True)
            return probe.stdout.readline().strip()

        outcomes = {}
        for path, damage in cases:
            (shutil.copytree if path.is_dir() else shutil.copy)(path, backup)
            DAMAGES[damage](path)
            outcomes[path.name, damage] = attaches()
            backup.replace(path)
        assert attaches() == "True"
    assert {case: said for case, said in outcomes.items() if said not in ("True", "False")} == {}
    assert outcomes["hook.py", "zeroed"] == outcomes["lib", "removed"] == "False"
    assert outcomes["csrc", "removed"] == "True"

    shutil.rmtree(package / "lib")
    (package / "csrc/table/torch/torch_table.h").unlink()
    said = fresh.run("-m", "torch_dlpack_ext", "build", check=False).stderr
    assert "C++ sources are missing or damaged" in said and "reinstall" in said
    pip("uninstall", "--yes", "torch-dlpack-ext")


def test_from_a_zip_file_we_step_aside(installation):
    installation.fill_cache()
    archive = shutil.make_archive(installation.root / "packages", "zip", installation.sources)
    report = installation.report(PYTHONPATH=archive)
    assert (report["owner"], report["stderr"], installation.compilations) == (STOCK_OWNER, "", 0)
    assert "such as a zip file" in report["reason"] and "unpack" in report["remedy"]
    assert [report["reason"] in warning for warning in report["warnings"]] == [True]
    includes = installation.command("includes", PYTHONPATH=archive)
    assert (includes.returncode, includes.stdout) == (1, "")
    assert includes.stderr.startswith(f"the kit's headers are not in {archive}")
