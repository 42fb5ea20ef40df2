"""A copy of the packages that has no library yet, with its own cache and compiler."""

import json
import shlex
import shutil
import sys

import torch_dlpack_ext
from support import run
from tools import cxx

# Prints the status, and the warnings of an import that is repeated by install().
REPORT = """
import dataclasses, json, warnings
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    import torch, torch_dlpack_ext
    state = torch_dlpack_ext.install()
assert torch.from_dlpack(torch.ones(2)).sum() == 2
ours = [str(w.message) for w in caught if "torch_dlpack_ext" in str(w.message)]
print(json.dumps(dataclasses.asdict(state) | {"warnings": ours}), flush=True)
"""

# A build takes most of a minute, so most tests replay one: all but the compiler is real.
_REPLAYING_COMPILER = """#!/bin/sh
for word; do [ "$previous" = -o ] && output=$word; previous=$word; done
case " $* " in
  *" -c "*) echo >> {root}/compilations
            while [ -e {root}/hold ]; do sleep 0.1; done
            {compile} ;;
  *" -shared "*) cp {library} "$output" ;;
  *) exec c++ "$@" ;;
esac
"""


def copy_sources(target):
    """What a fresh clone has."""
    ignore = shutil.ignore_patterns("lib", "__pycache__")
    for folder in ("torch_dlpack_ext", "_torch_dlpack_ext", "csrc"):
        shutil.copytree(cxx.ROOT / folder, target / folder, ignore=ignore)
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(cxx.ROOT / name, target)
    return target


class Installation:
    def __init__(self, root):
        self.root = root
        self.sources = copy_sources(root / "sources")
        self.cache = root / "cache"
        self.hold = root / "hold"  # while it exists, compilations wait
        self.compiler = root / "g++"
        self.variables = {
            "PYTHONPATH": self.sources,
            "TORCH_DLPACK_EXT_CACHE_DIR": self.cache,
            "CXX": self.compiler,
        }
        self.use_compiler()

    def use_compiler(self, compile='touch "$output"', library=None):
        library = shlex.quote(str(library or torch_dlpack_ext.status().library))
        root = shlex.quote(str(self.root))
        script = _REPLAYING_COMPILER.format(root=root, compile=compile, library=library)
        self.compiler.write_text(script)
        self.compiler.chmod(0o755)

    @property
    def compilations(self):
        record = self.root / "compilations"
        return len(record.read_bytes()) if record.exists() else 0

    def fill_cache(self):
        self.cache.mkdir()
        return self.cache / shutil.copy(torch_dlpack_ext.status().library, self.cache)

    def python(self, *arguments, prefix=(), **options):
        return run(*prefix, sys.executable, *arguments, **self.variables | options)

    def command(self, *arguments, **options):
        return self.python("-m", "torch_dlpack_ext", *arguments, **{"check": False} | options)

    def report(self, before="", **options):
        result = self.python("-c", before + REPORT, **options)
        return json.loads(result.stdout) | {"stderr": result.stderr}
