"""The same seeded programs with us and on stock torch. The manual lists all that may differ."""

import dataclasses
import json
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import torch

from support import probe_kernels, run, threads_library
from support.differences import DIFFERENT
from support.lifetimes import SAME
from tools import cxx

SEED = os.environ.get("DIFFERENTIAL_SEED", "0")
# `make matrix` runs only every third program.
STEP = int(os.environ.get("DIFFERENTIAL_STEP", "1"))
WRONG_SIGN = ("negated", "conjugated")
NO_MEMORY = ("zero tensor", "wrapper", "fake")
MEMORY = ("freed buffer", "freed storage")
VALUES = ("source", "result", "answer", "strides", "aliases")


@dataclasses.dataclass
class Difference:
    source: str
    route: str
    earlier: list[str]
    """The program's steps up to this one."""
    step: str
    fact: str
    stock: object
    ours: object

    def after(self, *steps):
        return any(step in self.earlier for step in steps)

    @property
    def refused(self):
        return self.fact == "error" and "BufferError" in (self.ours or ())

    @property
    def shares(self):
        """Whether the step passes the source's own memory to the table or a native method."""
        return self.route != "from_dlpack copy" or self.source == "fake"


# Keyed by the first column of the manual's table. After a refusal or a crash, the two programs
# have nothing more in common.
INTENDED = {
    "Sign bits": lambda d: (
        d.source in WRONG_SIGN
        and d.step == "start"
        and d.fact == "error"
        and (d.refused if d.shares else d.ours is None)
    ),
    "Missing memory": lambda d: (
        d.source in NO_MEMORY and d.step == "start" and d.refused and d.shares
    ),
    "Kind of refusal": lambda d: (
        d.refused and d.source in ("meta", "sparse", "parameter") and d.stock is not None
    ),
    "Leak on refusal": lambda d: (
        torch.__version__.startswith("2.10.")
        and d.source == "meta"
        and d.fact.startswith("freed")
        and d.ours is True
    ),
    "Changed source": lambda d: (
        d.after("source.data = result", "transpose source")
        and (
            d.fact == "crash"
            or (d.fact in VALUES and d.shares and d.route != "allocator")
            # Stock torch frees the memory that the result still points at.
            or (d.after("source.data = result") and d.fact in MEMORY and d.stock is True)
        )
    ),
    "Copies by `from_dlpack`": lambda d: (
        (
            d.route == "from_dlpack copy"
            and not d.after("round trip")
            and (
                (d.step in ("storage size", "resizable") and d.fact == "answer")
                or (d.step == "lazy clone of result" and d.fact == "error" and d.ours is None)
            )
        )
        or (d.route == "from_dlpack copy" and d.fact == "strides")
    ),
    "Unused strides": lambda d: (
        torch.__version__ < "2.10"
        and d.fact == "strides"
        and d.source in ("batch of one", "one element", "empty", "negated")
    ),
    "Views": lambda d: (
        torch.__version__ < "2.10"
        and d.source in ("view", "batch of one", "one element", "empty", "negated")
        and d.after("source.kept = result")
        and (d.fact, d.stock) == ("freed storage", True)
    ),
    "Older consumers": lambda d: (
        torch.__version__ < "2.10"
        and d.route in ("echo", "tvm_ffi.from_dlpack")
        and d.source in ("parameter", "own __dlpack__", "own __torch_function__", "fake", "meta")
    ),
}
ONLY_ON_SOME_VERSIONS = {
    "Leak on refusal",
    "Copies by `from_dlpack`",
    "Unused strides",
    "Changed source",
    "Views",
    "Older consumers",
}


def observe(**variables):
    """Before 2.10, stock torch has no table, and tvm-ffi falls back to capsules."""
    variables["TVM_FFI_DISABLE_TORCH_C_DLPACK"] = 1
    lines = run(
        sys.executable, "-m", "support.programs", SEED, STEP, **variables
    ).stdout.splitlines()
    return [json.loads(line) for line in lines]


def differences(program, stock, ours):
    (_, _, stock_crash), (_, _, our_crash) = stock[0], ours[0]
    if our_crash:
        yield Difference(
            program["source"], program["route"], [], "start", "our crash", 0, our_crash
        )
        return
    theirs, steps = {(step, fact): value for step, fact, value in stock[1:]}, []
    for step, fact, value in ours[1:]:
        steps = [*steps, step]
        about = (program["source"], program["route"], steps, step)
        if (step, fact) not in theirs:
            if stock_crash:
                yield Difference(*about, "crash", stock_crash, 0)
                return
        elif fact == "error" and value and theirs[step, fact]:
            if theirs[step, fact][0] not in value:  # a subclass is caught as well
                yield Difference(*about, fact, theirs[step, fact], value)
        elif value != theirs[step, fact]:
            yield Difference(*about, fact, theirs[step, fact], value)
            if fact == "error" and step != "lazy clone of result":
                return


def assert_named_programs_agree(stock, ours):
    for name in (*SAME, "deaths"):
        assert stock[name][0] == ours[name][0] == ["start", "crash", 0], name
        assert ours[name] == stock[name], name
    for name in DIFFERENT.keys() & ours.keys():
        assert (
            stock[name]
            != ours[name]
            == [["start", "crash", 0], ["end", "answer", DIFFERENT[name][1]]]
        ), name


def test_only_the_listed_differences():
    probe_kernels()
    threads_library(with_gil=True)
    with ThreadPoolExecutor() as pool:
        jobs = pool.submit(observe, TORCH_DLPACK_EXT_DISABLE=1), pool.submit(observe)
    (stock_named, *stock), (our_named, *ours) = (job.result() for job in jobs)
    assert_named_programs_agree(stock_named, our_named)
    assert len(ours) > 300 / STEP
    used, unlisted = set(), {}
    for (program, theirs), (_, mine) in zip(stock, ours, strict=True):
        for found in differences(program, theirs, mine):
            reasons = {
                name
                for name, applies in INTENDED.items()
                if applies(found) and found.fact != "our crash"
            }
            used |= reasons
            if not reasons:
                unlisted.setdefault((found.source, found.route, found.fact), found)
    assert not unlisted, "\n".join(
        f"{d.source}, {d.route}, {d.step}: {d.fact} is {d.ours}, not {d.stock}"
        for d in unlisted.values()
    )
    assert STEP > 1 or used >= set(INTENDED) - ONLY_ON_SOME_VERSIONS


def test_the_manual_has_the_same_list():
    page = (cxx.ROOT / "docs/table.md").read_text()
    assert set(re.findall(r"^\| \*\*(.*?)\*\*", page, re.M)) == {*INTENDED, *DIFFERENT}
