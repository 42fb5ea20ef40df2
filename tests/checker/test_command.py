import functools
import json
import sys

import pytest
import torch

from support import faulty, run, run_python
from torch_dlpack_ext.conformance import TargetError, check

pytestmark = pytest.mark.once


def command(*arguments, **options):
    return run(
        sys.executable, "-m", "torch_dlpack_ext", "check", *arguments, check=False, **options
    )


@pytest.mark.slow
def test_a_pass_from_a_module_in_the_working_folder(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from support.faulty import sound_arrays\n"
        "def samples():\n print('hi')\n return sound_arrays()"
    )
    result = command("mine:samples", cwd=tmp_path)
    assert result.returncode == 0
    assert result.stdout.splitlines()[-1].startswith("mine:samples PASSED")
    assert "import.malformed" in result.stderr


@pytest.mark.slow
def test_a_failure_as_json():
    result = command("--json", "support.faulty:MissingSlot")
    report = json.loads(result.stdout)
    assert (result.returncode, report["passed"]) == (1, False)
    (breach,) = (finding for finding in report["findings"] if finding["severity"] == "breach")
    assert set(breach) == {"severity", "rule", "case", "message", "remedy"}


def test_a_bad_target():
    result = command("nonsense")
    assert (result.returncode, result.stdout) == (2, "")
    assert "module:function" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("no_such_module:samples", "cannot import"),
        ("os:sep", "not a function"),
        ("builtins:list", "no samples"),
        ("builtins:len", "raised TypeError"),
        ("os:abort", "died"),
        (lambda: [torch.ones(1)], "cannot import"),
        ("__main__:samples", "move the function to a module"),
        (None, "a NoneType is not a target"),
        (functools.partial(list), "a partial is not a target"),
    ],
)
def test_targets_that_cannot_be_loaded(target, words):
    with pytest.raises(TargetError, match=words):
        check(target)


def test_a_type_without_a_table():
    assert [(f.rule, f.severity) for f in check("builtins:object").findings] == [
        ("table.attribute", "breach")
    ]


def test_torch_means_the_callers_table():
    faulty.LostSign()
    with pytest.raises(TargetError, match="another table"):
        check("torch")


@pytest.mark.slow
def test_slow_samples_are_no_hang():
    rules = []
    report = check("support.faulty:slow_parameter", time_limit=1.5, progress=rules.append)
    assert report, str(report)
    assert "torch.sign" in str(rules)  # a subclass gets torch's rules too


@pytest.mark.linux
def test_nothing_but_the_checker_loads_it():
    code = """
        import runpy, sys
        try:
            runpy.run_module("torch_dlpack_ext", run_name="__main__")
        except SystemExit:
            print("torch_dlpack_ext.conformance" in sys.modules)
            print("probes-" in open("/proc/self/maps").read())
    """
    assert run_python(code).stdout.endswith("False\nFalse\n")
