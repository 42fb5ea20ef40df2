"""The profile and accelerate() in the processes that a program starts."""

import json
import os
import sys

import pytest
import torch

from support import run
from torch_dlpack_ext import accelerate, status

VARIABLE = "TORCH_DLPACK_EXT_ACCELERATE"
PROGRAM = f"""
import multiprocessing, os, subprocess, sys, time, torch
{"import torch_dlpack_ext" * (torch.__version__ < "2.5")}  # torch 2.4 has no hook
library = torch.library.Library("theirs", "FRAGMENT")
library.define("python(Tensor x) -> Tensor")
library.impl("python", lambda x: x + 1, "CPU")
library.define("native(Tensor x) -> Tensor")
library.m.impl_t_t("native", "CPU")

def work(start):
    x = torch.tensor(start)
    for _ in range(10):
        x = torch.ops.theirs.native(torch.ops.theirs.python(x))
    return x.item()

def late():
    os.closerange(3, 1000)
    with open("own.txt", "w"):
        time.sleep(1)
        work(0)

if __name__ == "__main__":
    how = sys.argv[1]
    if how == "worker":
        work(0)
    elif how == "others":
        multiprocessing.get_context("fork").Process(target=late).start()  # joined only at exit
        subprocess.run([sys.executable, __file__, "worker"], check=True)
        if child := os.fork():
            os.waitpid(child, 0)
        else:
            os._exit(work(-10))
    else:
        with multiprocessing.get_context(how).Pool(2) as pool:  # which ends them by a signal
            print(pool.map(work, [0, 100]))
"""


def profile_of(folder, *arguments, **environment):
    (folder / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "torch_dlpack_ext", "profile", "--json", *arguments]
    *printed, last = run(
        *command, cwd=folder, TMPDIR=str(folder), **environment
    ).stdout.splitlines()
    assert not [*folder.glob("torch_dlpack_ext-*")]
    summary = json.loads(last)
    return printed, summary, {row["operator"]: row["calls"] for row in summary["operators"]}


@pytest.mark.slow
@pytest.mark.parametrize(
    "how",
    [pytest.param("spawn", marks=pytest.mark.once), pytest.param("fork", marks=pytest.mark.linux)],
)
def test_the_printed_variable_reaches_the_workers_that_the_profile_saw(tmp_path, how):
    printed, summary, calls = profile_of(tmp_path, "program.py", how)
    assert (printed, calls) == (["[10, 110]"], {"theirs::python": 20, "theirs::native": 20})
    assert summary["processes"] >= 2 and summary["accelerated_calls"] == 0
    assert summary["setting"] == f"{VARIABLE}=theirs"
    again, summary, _ = profile_of(tmp_path, "program.py", how, **{VARIABLE: "theirs"})
    assert (again, summary["accelerated_calls"], summary["setting"]) == (printed, 40, None)


@pytest.mark.linux
def test_a_subprocess_a_bare_fork_and_a_worker_that_closes_all_files(tmp_path):
    printed, summary, calls = profile_of(tmp_path, "program.py", "others")
    assert (printed, summary["processes"], calls["theirs::native"]) == ([], 4, 30)
    assert (tmp_path / "own.txt").read_text() == ""


@pytest.mark.once
@pytest.mark.linux
def test_torchrun(tmp_path):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    _, summary, calls = profile_of(
        tmp_path, *torchrun, "--nproc-per-node=2", "program.py", "worker"
    )
    assert (summary["processes_with_calls"], calls["theirs::native"]) == (2, 20)


@pytest.mark.parametrize("before", [None, "", " 'mine, a' "])
def test_accelerate_sets_its_variable_and_undo_restores_it(monkeypatch, before):
    monkeypatch.delenv(VARIABLE, raising=False)
    if before is not None:
        monkeypatch.setenv(VARIABLE, before)
    given = "mine,a," if before else "a,"
    first, second = accelerate("a", "b"), accelerate("c")
    assert (os.environ[VARIABLE], status().accelerated) == (f"{given}b,c", ("a", "b", "c"))
    first.undo()
    assert os.environ[VARIABLE] == (f"{given}c" if before else "c")
    second.undo()
    assert (os.environ.get(VARIABLE), status().accelerated) == (before, ())
