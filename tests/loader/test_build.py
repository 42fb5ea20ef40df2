"""The build at import: once for everyone, and harmless when it fails."""

import concurrent.futures
import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from _torch_dlpack_ext import scratch
from support import STOCK_OWNER, environment, run
from support.extras import require_program
from support.installation import REPORT, Installation
from tools import cxx

pytestmark = pytest.mark.once
BUILDING = "torch_dlpack_ext: building the library for torch"
# In a mount namespace of its own, with a small file system on the folder "$0".
MOUNTED = 'mount -t tmpfs -o "$1" none "$0" && shift && exec "$@"'


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def assert_goes_on(report, *words):
    assert (report["active"], report["owner"]) == (False, STOCK_OWNER)
    (warning,) = report["warnings"]
    for expected in (*words, "python -m torch_dlpack_ext build"):
        assert expected in warning
    assert words[0] in report["reason"]


def log_of(installation):
    (log,) = installation.cache.glob("torch*.log")
    return log


def mounted(folder, options):
    require_program("unshare")
    require_program("mount")
    folder.mkdir()
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", MOUNTED, folder, options]
    if run("sh", "-c", '"$@" true', "-", *prefix, check=False).returncode != 0:
        pytest.skip("this user cannot have a mount namespace")
    return prefix


def test_builds_once_after_the_hook_found_nothing(installation):
    first, second = installation.report(), installation.report()
    assert first["active"]
    assert Path(first["library"]).parent == installation.cache
    assert first["stderr"].startswith(BUILDING)
    assert (first["stderr"].count("\n"), first["warnings"]) == (1, [])
    assert (second["library"], second["stderr"]) == (first["library"], "")
    assert installation.compilations == 1


def test_a_build_leaves_the_users_files_alone(installation):
    """The cache is the user's working folder, and holds an abandoned build."""
    folder = installation.cache
    for name in ("build-release", f"{scratch.PREFIX}old"):
        (folder / name).mkdir(parents=True)
        os.utime(folder / name, (0, 0))
    (folder / "setuptools.py").write_text("raise SystemExit('a module of the user')")
    (folder / "program.py").write_text("import torch_dlpack_ext as t\nassert t.status().active")
    installation.python("program.py", cwd=folder)
    assert [path.name for path in folder.iterdir() if path.is_dir()] == ["build-release"]


@pytest.mark.slow
def test_eight_ranks_share_a_real_build_on_an_odd_path_without_ninja(tmp_path):
    installation = Installation(tmp_path / "l'été à Zürich")
    tools = tmp_path / "tools"
    tools.mkdir()
    (tools / "ninja").write_text("#!/bin/sh\nexit 127\n")
    (tools / "ninja").chmod(0o755)
    (tmp_path / "rank.py").write_text("import torch_dlpack_ext as t\nassert t.status().active\n")
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=8", "--standalone"]
    path = f"{tools}{os.pathsep}{os.environ['PATH']}"
    launch += ["--local-addr=127.0.0.1", tmp_path / "rank.py"]
    assert installation.python(*launch, CXX=None, PATH=path).stderr.count(BUILDING) == 1
    left = [path.suffix for path in installation.cache.iterdir() if path.suffix != ".lock"]
    assert sorted(left) == [".log", ".so", ".so"]  # with the checker's probes


@pytest.mark.slow
@pytest.mark.parametrize("kill", [os.kill, os.killpg], ids=["the importer", "its group"])
def test_a_killed_build_blocks_nobody(installation, kill):
    installation.hold.touch()
    variables = environment(**installation.variables)
    command = [sys.executable, "-c", REPORT]
    with subprocess.Popen(command, env=variables, cwd="/", start_new_session=True) as victim:
        wait_until(lambda: installation.compilations)
        kill(victim.pid, signal.SIGKILL)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        survivor = pool.submit(installation.report)
        wait_until(lambda: installation.compilations == 2)
        installation.hold.unlink()
    assert survivor.result()["active"]
    assert "waiting" not in survivor.result()["stderr"]


@pytest.mark.slow
@pytest.mark.parametrize("code", ["ENOLCK", "ENOSYS"])
def test_two_hosts_without_locks_build_privately(installation, code):
    no_locks = (
        "import errno, fcntl\n"
        f"def refuse(*_): raise OSError(errno.{code}, 'No locks available')\n"
        "fcntl.flock = refuse\n"
    )
    installation.hold.touch()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        hosts = [pool.submit(installation.report, no_locks) for _ in range(2)]
        wait_until(lambda: installation.compilations == 2)
        assert not list(installation.cache.glob("*.so"))
        installation.hold.unlink()
    assert all(host.result()["active"] for host in hosts)
    assert not list(installation.cache.glob(f"{scratch.PREFIX}*"))


@pytest.mark.slow
def test_another_users_files_in_a_shared_cache_are_no_obstacle(installation):
    """Theirs are a lock, a log, the record of a failure, and a damaged library."""
    require_program("setpriv")
    # This user may read everything, as it must to run this Python, but write only its own files.
    reader = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
    other = ["setpriv", "--securebits=+no_setuid_fixup", "--reuid=54321", *reader]
    if run("sh", "-c", '"$@" true', "-", *other, check=False).returncode != 0:
        pytest.skip("this user cannot act as another")
    installation.fill_cache().write_bytes(b"damaged")
    for folder in (installation.root, installation.cache):
        folder.chmod(0o1777)
    assert_goes_on(installation.report(CXX="/nonexistent"), "there is no C++ compiler")
    theirs = {path: path.read_bytes() for path in installation.cache.iterdir()}
    report = installation.report(prefix=other)
    assert (report["warnings"], Path(report["library"]).stat().st_uid) == ([], 54321)
    assert theirs == {path: path.read_bytes() for path in theirs}
    assert_goes_on(installation.report(CXX="/nonexistent"), "there is no C++ compiler")


def test_a_truncated_library_is_reported_or_built_again(installation):
    library = installation.fill_cache()
    library.write_bytes(library.read_bytes()[:20000])
    report = installation.report(TORCH_DLPACK_EXT_NO_BUILD=1)
    assert_goes_on(report, "truncated or damaged", "NO_BUILD=1 forbids a build")
    assert installation.compilations == 0
    assert installation.report()["active"]


def test_a_library_that_does_not_load_is_never_published(installation):
    installation.use_compiler(library=cxx.ROOT / "LICENSE")
    assert_goes_on(installation.report(), "does not work here", str(log_of(installation)))
    assert not list(installation.cache.glob("*.so"))


def test_a_library_that_fails_only_in_this_program_is_built_once(installation):
    patch = "import torch\ntorch.Tensor.storage_offset = lambda self: 0\n"
    for _ in range(2):
        report = installation.report(patch, TORCH_DEVICE_BACKEND_AUTOLOAD=0)
        assert_goes_on(report, "disagrees about the offset")
    assert installation.compilations == 1


@pytest.mark.slow
def test_a_torch_that_breaks_the_operators_still_gets_the_table(installation):
    source = installation.sources / "csrc/operator/dispatcher_internals.h"
    source.write_text(f"#error this torch has changed\n#include <gone>\n{source.read_text()}")
    code = """if True:
        import torch, torch_dlpack_ext as ours
        @ours.custom_op("my::double", mutates_args=["out"], outputs={"out": "x"})
        def double(out: torch.Tensor, x: torch.Tensor) -> None:
            out.copy_(x * 2)
        assert ours.status().active and double(ours.from_dlpack(torch.ones(1))).item() == 2
        print(ours.status().operators)
    """
    printed = installation.python("-c", code, CXX=None, CXXFLAGS="-O0").stdout
    assert "the operators did not compile" in printed
    assert "this torch has changed" in log_of(installation).read_text()


def test_a_compiler_that_was_killed_does_not_cost_the_operators(installation):
    killed = (
        'case $output in *operators*) echo "Killed signal" >&2; exit 1 ;; esac; touch "$output"'
    )
    installation.use_compiler(killed)
    assert_goes_on(installation.report(), "ran out of memory")
    assert installation.compilations == 1


def test_a_missing_compiler_is_remembered_until_there_is_one(installation):
    first, again = (installation.report(CXX="", PATH="/nonexistent") for _ in range(2))
    assert_goes_on(first, "there is no C++ compiler", "g++", str(log_of(installation)))
    assert (again["warnings"], again["stderr"]) == (first["warnings"], "")
    mended = installation.report()
    assert (mended["active"], mended["warnings"], installation.compilations) == (True, [], 1)


def test_an_open_quote_in_the_compilers_name_is_only_a_failed_build(installation):
    assert_goes_on(installation.report(CXX='g++ "'), "the build failed", "No closing quotation")


def test_a_failed_build_is_not_repeated_until_asked(installation):
    installation.use_compiler("echo 'error: out of cheese' >&2; exit 1")
    first = installation.report()
    assert_goes_on(first, "out of cheese", str(log_of(installation)))
    installation.use_compiler()
    again = installation.report()
    assert (again["warnings"], again["stderr"]) == (first["warnings"], "")
    built = installation.command("build", TORCH_DLPACK_EXT_NO_BUILD=1, check=True)
    assert installation.report()["library"] == built.stdout.strip()


def test_no_python_headers(installation):
    hide = shlex.quote(f"-I{cxx.PYTHON_INCLUDE}")
    installation.use_compiler(
        f'for word; do shift; [ "$word" = {hide} ] || set -- "$@" "$word"; done; c++ -E "$@"'
    )
    report = installation.report()
    assert_goes_on(report, "Python's headers are missing", "python3-dev", str(log_of(installation)))
    assert "Python.h" in log_of(installation).read_text()


def test_read_only_home(installation, tmp_path):
    prefix = mounted(tmp_path / "home", "ro")
    unset = {"TORCH_DLPACK_EXT_CACHE_DIR": None, "XDG_CACHE_HOME": None}
    report = installation.report(prefix=prefix, HOME=tmp_path / "home", **unset)
    assert_goes_on(report, "Read-only file system", "TORCH_DLPACK_EXT_CACHE_DIR")


def test_missing_home(installation):
    unknown_user = "import pwd\npwd.getpwuid = {}.__getitem__\n"
    unset = dict.fromkeys(["TORCH_DLPACK_EXT_CACHE_DIR", "XDG_CACHE_HOME", "HOME"])
    report = installation.report(unknown_user, **unset)
    assert_goes_on(report, "no home folder", "TORCH_DLPACK_EXT_CACHE_DIR")


@pytest.mark.slow
@pytest.mark.parametrize("size", ["4k", "64k"])
def test_full_disk(installation, size):
    report = installation.report(prefix=mounted(installation.cache, f"size={size}"))
    assert_goes_on(report, "the disk is full", str(installation.cache))


def test_conversions_without_a_library_say_why(installation):
    code = """if True:
        import json, torch
        from torch_dlpack_ext import from_dlpack, to_dlpack
        for convert in (from_dlpack, to_dlpack):
            try:
                convert(torch.ones(1))
            except RuntimeError as error:
                print(json.dumps([str(error), error.__context__ is None]))
    """
    lines = installation.python("-c", code, TORCH_DLPACK_EXT_NO_BUILD=1).stdout.splitlines()
    assert lines == [lines[0]] * 2
    message, stands_alone = json.loads(lines[0])
    assert "forbids a build. To fix it, run `python -m torch_dlpack_ext build`" in message
    assert stands_alone
