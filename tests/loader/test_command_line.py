"""`python -m torch_dlpack_ext` and its commands."""

import json

import pytest
import torch

from support import STOCK_OWNER


@pytest.mark.once
def test_status_when_ours_is_active(installation):
    library = installation.fill_cache()
    result = installation.command("status", "--json")
    state = json.loads(result.stdout)
    assert (result.returncode, state["active"], state["library"]) == (0, True, str(library))
    assert (state["version"], state["torch"]) == ([1, 3], torch.__version__)
    assert list(state["searched"].values()) == ["no such folder", f"found {library.name}"]
    assert state["gpu_stream_matches"] is (True if torch.cuda.is_available() else None)


@pytest.mark.once
def test_status_tells_where_importing_torch_is_not_enough(installation):
    installation.fill_cache()
    result = installation.command("--json", TORCH_DEVICE_BACKEND_AUTOLOAD=0)
    assert (result.returncode, json.loads(result.stdout)["autoloaded"]) == (0, False)


def test_status_explains_and_builds_nothing(installation):
    result = installation.command()
    assert (result.returncode, result.stderr, installation.compilations) == (1, "", 0)
    for line in (
        f"table:     {STOCK_OWNER or 'none'}",
        f"looked in: {installation.sources}/_torch_dlpack_ext/lib: no such folder",
        f"looked in: {installation.cache}: no such folder",
        "why:       none has been built for torch",
        "to fix:    run `python -m torch_dlpack_ext build`",
    ):
        assert line in result.stdout


@pytest.mark.once
def test_a_failed_build_is_reported_by_both_commands(installation):
    installation.use_compiler("echo 'x.cpp:1: error: out of cheese' >&2; exit 1")
    build, status = installation.command("build"), installation.command("status")
    assert (build.returncode, build.stdout, status.returncode) == (1, "", 1)
    assert "Traceback" not in build.stderr
    for text in (build.stderr, status.stdout):
        assert f"out of cheese); the compiler's log is {installation.cache}" in text


@pytest.mark.once
@pytest.mark.parametrize(("command", "folder"), [("includes", "include"), ("cmakedir", "cmake")])
@pytest.mark.parametrize("options", [[], ["-S"]], ids=["with torch", "without"])
def test_asking_for_the_kit_builds_nothing(installation, command, folder, options):
    result = installation.python(*options, "-m", "torch_dlpack_ext", command)
    assert str(installation.sources / "csrc" / folder) in result.stdout
    assert (result.stderr, installation.cache.exists()) == ("", False)
