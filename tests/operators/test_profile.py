"""The profile, as a context manager and as a command."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import tvm_ffi
from torch import Tensor

from support import run
from support.operators import define, is_direct, python_frames_of
from support.special import Subclass
from torch_dlpack_ext import accelerate, profile

X = torch.ones(2)
NAP = 0.02
SCRIPT = """
import sys, torch
library = torch.library.Library("theirs", "FRAGMENT")
library.define("op(Tensor x) -> Tensor")
library.impl("op", lambda x: x * 2, "CPU")
if __name__ == "__main__":
    print(sys.argv[1:], [torch.ops.theirs.op(torch.ones(1)).item() for _ in range(3)])
    sys.exit(int(sys.argv[1]))
"""


def nap(x: Tensor) -> Tensor:
    time.sleep(NAP)
    return x * 2


def rows_of(result):
    return {row["operator"]: row for row in json.loads(result.to_json())["operators"]}


@pytest.fixture
def theirs():
    with torch.library._scoped_library("theirs", "FRAGMENT") as library:
        for name in ("impl", "registered", "outer", "compiled"):
            library.define(f"{name}(Tensor x) -> Tensor")
        library.impl("impl", nap, "CPU")
        library.impl("outer", lambda x: torch.ops.theirs.impl(x), "CPU")
        library.m.impl_t_t("compiled", "CPU")
        torch.library.register_kernel("theirs::registered", "cpu", nap, lib=library)
        torch.library.custom_op("theirs::custom", nap, mutates_args=())
        yield torch.ops.theirs


@pytest.mark.parametrize("name", ["impl", "registered", "custom"])
@pytest.mark.parametrize("is_accelerated", [False, True])
def test_it_tells_a_kernels_time_from_its_dispatch(theirs, name, is_accelerated):
    operator = getattr(theirs, name)
    with accelerate("theirs" if is_accelerated else "others"):
        operator(X)
        before = python_frames_of(lambda: operator(X))
        with profile() as result:
            results = [operator(X), operator.default(X), operator(X.as_subclass(Subclass))]
        operator(X)
        assert python_frames_of(lambda: operator(X)) == before
    (row,) = rows_of(result).values()
    assert [each.tolist() for each in results] == [[2, 2]] * 3
    assert (row["calls"], row["direct_share"]) == (3, pytest.approx(2 / 3))
    assert row["kernel_seconds"] >= 3 * NAP and row["dispatch_seconds"] < row["kernel_seconds"]
    assert "'x' is a Subclass" in row["reason"]
    assert str(result).endswith("sped up 2 of 3 calls." if is_accelerated else "ACCELERATE=theirs")


def test_nested_calls_threads_and_cpp_kernels(theirs):
    with profile() as result, ThreadPoolExecutor(2) as pool:
        list(pool.map(theirs.outer, [X] * 4))
        theirs.compiled(torch.ops.aten.neg(X))
    rows = rows_of(result)
    assert {name: row["calls"] for name, row in rows.items()} == {
        "theirs::outer": 4,
        "theirs::impl": 4,
        "theirs::compiled": 1,
        "aten::neg": 1,
    }
    assert str(result).endswith("ACCELERATE=aten,theirs")
    assert (
        rows["theirs::outer"]["kernel_seconds"] < 4 * NAP <= rows["theirs::impl"]["kernel_seconds"]
    )
    assert not is_direct(theirs.outer, X)


def test_the_share_is_of_the_time_between_the_first_call_and_the_last(theirs):
    with profile() as result:
        time.sleep(1)
        start = time.perf_counter()
        theirs.impl(X), time.sleep(NAP), theirs.compiled(X)
        span = time.perf_counter() - start
    assert 2 * NAP <= json.loads(result.to_json())["run_seconds"] < span
    assert "would save about" in str(result)


def test_our_own_operators_and_a_kernel_that_raises():
    python = define(lambda x: 1 / 0, schema="(Tensor x) -> ()")
    native = define(tvm_ffi.get_global_func("testing.nop"), schema="(Tensor x) -> ()")
    with profile() as result:
        native(X)
        with pytest.raises(ZeroDivisionError):
            python(X)
        with pytest.raises(RuntimeError, match="running already"), profile():
            pass
    assert [(row["calls"], row["direct_share"]) for row in rows_of(result).values()] == [(1, 1)] * 2
    assert python_frames_of(lambda: native(X)) == []


def test_a_compiled_function_runs_as_before(theirs):
    torch.library.register_fake("theirs::custom", torch.empty_like)
    function = torch.compile(lambda x: theirs.custom(x) + 1, backend="aot_eager", fullgraph=True)
    with profile() as result:
        assert function(X).tolist() == function(X).tolist() == [3, 3]
    assert rows_of(result)["theirs::custom"]["kernel_seconds"] >= 2 * NAP


def command(*arguments, folder):
    (folder / "my script.py").write_text(SCRIPT)
    (folder / "mine.py").write_text(SCRIPT)
    base = [sys.executable, "-m", "torch_dlpack_ext", "profile"]
    return run(*base, *arguments, cwd=folder, check=False)


def test_the_command_on_a_script(tmp_path):
    result = command("my script.py", "3", "--json", folder=tmp_path)
    lines = result.stdout.splitlines()
    assert (result.returncode, lines[0]) == (3, "['3', '--json'] [2.0, 2.0, 2.0]")
    assert lines[2].split()[:2] == ["theirs::op", "3"] and "100%" in lines[2]
    assert lines[-1] == "TORCH_DLPACK_EXT_ACCELERATE=theirs"


def test_the_command_on_a_module_that_fails(tmp_path):
    result = command("--json", "-o", "out.json", "-m", "mine", "three", folder=tmp_path)
    assert result.returncode == 1 and "invalid literal" in result.stderr
    assert json.loads((tmp_path / "out.json").read_text())["operators"][0]["calls"] == 3


@pytest.mark.once
@pytest.mark.parametrize(("arguments", "words"), [((), "no program"), (("x.py",), "no file x.py")])
def test_the_command_without_a_program(tmp_path, arguments, words):
    result = command(*arguments, folder=tmp_path)
    assert result.returncode == 2 and words in result.stderr
