"""`python -m torch_dlpack_ext`."""

import argparse
import contextlib
import dataclasses
import importlib
import json
import sys
from pathlib import Path

import torch

from _torch_dlpack_ext import kit, library, tables
from _torch_dlpack_ext.failure import UnavailableError

from . import profile, status
from ._accelerate import accelerate_from_environment
from ._operator import self_test
from ._profile.signals import end_like_program
from ._profile.workers import profile_program

_NO_AUTOLOAD = "`import torch` does not attach it here; import torch_dlpack_ext before tvm_ffi"


def _gpu_stream_matches() -> bool | None:
    """Whether the active table reports torch's side stream. None without a GPU or our library."""
    if library.loaded is None or not status().active or not torch.cuda.is_available():
        return None
    side = torch.cuda.Stream()  # type: ignore[no-untyped-call]
    device = 10 if torch.version.hip else 2, side.device.index  # kDLROCM or kDLCUDA
    with torch.cuda.stream(side), contextlib.suppress(BufferError, RuntimeError):
        return bool(
            tables.current_stream(library.loaded.table_address, *device) == side.cuda_stream
        )
    return False


def _status(arguments: argparse.Namespace) -> int:
    autoloaded = status().active
    library.install(build=False)
    if library.loaded is not None:
        self_test.verdict()
        accelerate_from_environment()
        # Only an imported one can be judged.
        for name in ["tvm_ffi"] * status().active + ["triton"] * ("triton" in status().accelerated):
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
    state, stream_matches = status(), _gpu_stream_matches()
    if arguments.json:
        extras = {
            "torch": str(torch.__version__),
            "autoloaded": autoloaded,
            "gpu_stream_matches": stream_matches,
        }
        print(json.dumps(dataclasses.asdict(state) | extras, indent=2))
    else:
        version = " (DLPack {}.{})".format(*state.version) if state.version else ""
        stream = {True: "same as torch's", False: "NOT torch's: report this bug", None: None}
        rows = [
            ("torch", str(torch.__version__)),
            ("table", f"{state.owner or 'none'}{version}"),
            ("library", state.library),
            ("autoload", _NO_AUTOLOAD if state.active and not autoloaded else None),
            ("methods", "native" if state.protocol else None),
            ("tvm-ffi", state.tvm_ffi or "we make its calls"),
            ("stream", stream[stream_matches]),
            *(("looked in", f"{folder}: {found}") for folder, found in state.searched.items()),
            ("operators", state.operators),
            ("faster", ", ".join(state.accelerated)),
            ("triton", "triton" in state.accelerated and (state.triton or "we make its launches")),
            ("caution", state.caution),
            ("why", state.reason),
            ("to fix", state.remedy),
        ]
        print("\n".join(f"{label + ':':11}{text}" for label, text in rows if text))
    return 0 if state.active and stream_matches is not False else 1


def _build(_: argparse.Namespace) -> int:
    print(library.obtain(retry=True).__file__)
    return 0


def _kit_path(arguments: argparse.Namespace) -> int:
    return kit.run_command(arguments.command)


def _check(arguments: argparse.Namespace) -> int:
    from . import conformance

    if arguments.target == "torch":
        library.install()
    try:
        report = conformance.check(
            arguments.target,
            time_limit=arguments.time_limit,
            progress=lambda line: print(line, file=sys.stderr, flush=True),
        )
    except (ValueError, UnavailableError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(report.to_json() if arguments.json else report)
    return 0 if report.passed else 1


def _profile(arguments: argparse.Namespace) -> int:
    try:
        if arguments.output:
            arguments.output.touch()  # rather than fail after a long run
        library.obtain()
        library.install()
        with profile():  # raises here where the program could not be profiled
            pass
        code, result = profile_program(arguments.program, arguments.module)
    except (OSError, ValueError, RuntimeError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    text = result.to_json() if arguments.json else str(result)
    if arguments.output:
        arguments.output.write_text(f"{text}\n", encoding="utf-8")
    else:
        try:
            print(text, flush=True)
        except BrokenPipeError:  # Ctrl-C ends a `| tee` too.
            print(text, file=sys.stderr)
    return end_like_program(code)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m torch_dlpack_ext")
    parser.set_defaults(run=_status)
    parser.add_argument("--json", action="store_true", help="print JSON")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, run, summary in (
        ("status", _status, "say which table is active and why (the default); exit 0 if ours"),
        ("build", _build, "build the library now unless it is ready, and print its path"),
        ("includes", _kit_path, "print the -I flags for the C++ kit"),
        ("cmakedir", _kit_path, "print the folder of the kit's CMake package"),
        ("check", _check, "check an exchange table against the DLPack specification"),
        ("profile", _profile, "run a program, and show what its calls of kernels cost"),
    ):
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(run=run)
        if name in ("status", "check", "profile"):
            command.add_argument(
                "--json", action="store_true", default=argparse.SUPPRESS, help="print JSON"
            )
        if name == "check":
            help_text = "torch (the default), torch-native, or module:function giving samples"
            command.add_argument("target", nargs="?", default="torch", help=help_text)
            command.add_argument("--time-limit", type=float, default=5, help="seconds per case")
        if name == "profile":
            command.add_argument(
                "-o",
                "--output",
                type=lambda path: Path(path).absolute(),
                help="write the result to this file, apart from the program's own output",
            )
            command.add_argument(
                "-m", dest="module", action="store_true", help="the program is a module's name"
            )
            command.add_argument("program", nargs=argparse.REMAINDER, help="and its arguments")
    arguments = parser.parse_args()
    try:
        return int(arguments.run(arguments))
    except (UnavailableError, FileNotFoundError) as error:
        print(error, file=sys.stderr)
        return 1


if __name__ == "__main__":
    sys.exit(main())
