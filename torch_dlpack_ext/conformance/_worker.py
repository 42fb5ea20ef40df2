"""The child process: lists a target's cases, then runs each one whose number it is sent."""

import contextlib
import json
import os
import sys
import time
import warnings
from collections.abc import Callable

import torch

from _torch_dlpack_ext import attach, library, tables

from .. import status
from .._operator.torch_internals import look_up
from . import _allocate_rules, _export_rules, _import_rules, _table_rules, _torch_rules
from ._case import Case, Samples, run
from ._runner import TargetError


def _torch_samples() -> list[object]:
    def grid() -> torch.Tensor:
        return torch.arange(24.0).reshape(4, 6)

    samples = [grid(), grid()[1:, ::2].t(), torch.tensor(7), torch.nn.Parameter(grid())]
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    return [*samples, *(grid().cuda(index)[1:, ::2] for index in gpus)]


def _use_torch_table() -> None:
    own = attach.torch_table()
    if own is None:
        raise TargetError(f"torch {torch.__version__} has no table of its own; 2.10 added one")
    library.uninstall()
    setattr(torch.Tensor, tables.STANDARD_NAME, own)


def _use_table_of(owner: str) -> None:
    """A new process attaches ours, whatever the checker's caller has."""
    if owner != "torch_dlpack_ext":
        library.uninstall()
    if str(status().owner) != owner:
        raise TargetError(
            "a new process has another table on torch.Tensor; "
            "name a module:function that attaches yours and returns tensors"
        )


def _import_function(target: str) -> Callable[[], object]:
    try:
        found = look_up(target)
    except Exception as error:
        raise TargetError(
            f"cannot import {target}: {error!r}; check the name and sys.path"
        ) from None
    if not callable(found):
        raise TargetError(f"{target} is not a function; name one that returns sample objects")
    return found  # type: ignore[no-any-return]


def _samples_of(target: str) -> Samples:
    if target == "torch-native":
        _use_torch_table()
    make = _torch_samples if target in ("torch", "torch-native") else _import_function(target)

    def samples() -> list[object]:
        made = make()
        is_many = isinstance(made, list | tuple) or hasattr(made, "__next__")
        return list(made) if is_many else [made]  # type: ignore[call-overload]

    return samples


def _cases_of(target: str) -> list[Case]:
    samples = _samples_of(target)
    try:
        made = samples()
    except Exception as error:
        raise TargetError(f"{target} raised {error!r}; it must return sample objects") from None
    if not made or any(sample is None for sample in made):
        raise TargetError(f"{target} returned no samples; return a list of arrays")
    types = list(dict.fromkeys(map(type, made)))
    # Subclasses that share a table need it checked only once.
    owners = list({id(tables.attribute_of(cls)): cls for cls in reversed(types)}.values())
    cases = [*_table_rules.cases(owners), *_export_rules.cases(samples, made)]
    cases += [*_import_rules.cases(owners), *_allocate_rules.cases(owners, made)]
    torch_table = tables.attribute_of(torch.Tensor)
    if any(issubclass(t, torch.Tensor) and tables.attribute_of(t) is torch_table for t in types):
        cases += _torch_rules.cases()
    rules = list(dict.fromkeys(case.rule for case in cases))
    return sorted(cases, key=lambda case: rules.index(case.rule))


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)
    warnings.simplefilter("ignore")
    with contextlib.suppress(ImportError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    def answer(value: object) -> None:
        print("\nanswer", json.dumps(value), file=answers, flush=True)

    try:
        if sys.argv[2:]:
            _use_table_of(sys.argv[2])
        start = time.monotonic()
        cases = _cases_of(sys.argv[1])
    except TargetError as error:
        answer(str(error))
        return
    answer([[(case.rule, case.label) for case in cases], time.monotonic() - start])
    for line in sys.stdin:
        answer(run(cases[int(line)]))


if __name__ == "__main__":
    main()
