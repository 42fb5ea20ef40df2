"""Runs a user's script or module as `python` would, once this package has been imported."""

import os
import runpy
import sys


def command_for(program: list[str], is_module: bool) -> list[str]:
    program = program[1:] if program[:1] == ["--"] else program
    if not program:
        raise ValueError("no program was given; add script.py, or -m and a module's name")
    if not is_module and not os.path.exists(program[0]):
        raise ValueError(f"there is no file {program[0]}; for a module, use -m")
    # What stands before our own `-m torch_dlpack_ext` is the interpreter's, such as -u or -X dev.
    options = sys.orig_argv[1 : -len(sys.argv) - 1]
    return [sys.executable, *options, "-m", __name__, "module" if is_module else "file", *program]


if __name__ == "__main__":
    _, kind, *sys.argv = sys.argv
    if kind == "module":
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))
        runpy.run_path(sys.argv[0], run_name="__main__")
