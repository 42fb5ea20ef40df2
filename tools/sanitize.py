"""Runs the extension's tests on a library built with AddressSanitizer and UBSan."""

import os
import subprocess
import sys
import tempfile

from . import cxx

FLAGS = "-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
TESTS = ["tests/table", "tests/conversions", "tests/stress", "tests/kit", "tests/operators"]


def main() -> int:
    # Flags are no part of a library's key, so this one must not reach the usual cache.
    with tempfile.TemporaryDirectory() as cache:
        preloaded = cxx.sanitizer_environment()
        variables = {**os.environ, **preloaded, "TORCH_DLPACK_EXT_CACHE_DIR": cache}
        # The compiler's wrapper also keeps the preloaded sanitiser out of the compiler itself.
        compiler = os.path.join(cache, "g++")
        with open(compiler, "w", opener=lambda path, flags: os.open(path, flags, 0o755)) as script:
            script.write(f'#!/bin/sh\nunset LD_PRELOAD\nexec c++ "$@" {FLAGS}\n')
        build = [sys.executable, "-m", "torch_dlpack_ext", "build"]
        library = subprocess.check_output(build, env=variables | {"CXX": compiler}, text=True)
        if not library.startswith(cache):
            raise SystemExit(
                f"error: {library.strip()} has no sanitiser and comes first; remove it"
            )
        tests = [sys.executable, "-m", "pytest", "-q", "-n2", "-m", "not once and not slow"]
        return subprocess.call([*tests, *(sys.argv[1:] or TESTS)], env=variables, cwd=cxx.ROOT)


if __name__ == "__main__":
    sys.exit(main())
