"""Sound tables pass, and each rule catches a producer that breaks it."""

import gc

import pytest

import torch_dlpack_ext
from support import faulty, needs_torch
from torch_dlpack_ext.conformance import Finding, Report, _case, _worker, check


def test_our_table_passes_every_rule_and_each_has_a_fault():
    lines = []
    report = check(progress=lines.append)
    assert report, str(report)
    assert {finding.severity for finding in report.findings} == {"note"}
    assert {line.split()[-1] for line in lines} == {rule for rule, _ in faulty.FAULTS.values()}


@pytest.mark.once
def test_the_kits_example_passes():
    faulty.sound_arrays()
    report = check(faulty.sound_arrays)
    assert {finding.severity for finding in report.findings} == {"note"}, str(report)
    assert "the caller must free" in str(report)


def check_here(target, rule):
    """One rule, without a worker. A whole check() for each fault would add minutes to CI, and the
    faults that crash or leak already show that a worker's findings reach the report."""
    cases = [case for case in _worker._cases_of(target) if case.rule == rule]
    findings = [Finding(s, rule, case.label, m, r) for case in cases for s, m, r in _case.run(case)]
    return Report(target, len(cases), tuple(findings))


def test_the_search_for_leaks_makes_no_garbage_of_its_own():
    """Python without a GIL collects so late that such garbage would count as the table's leak."""
    cases = [case for case in _worker._cases_of("torch") if case.rule.endswith(".leak")]
    gc.collect()
    gc.disable()
    for case in cases:
        assert _case.run(case) == []
        assert gc.collect() < _case._LEAK_CALLS, case.rule
    assert len(cases) == 3


@pytest.mark.once
@pytest.mark.parametrize("fault", faulty.FAULTS)
def test_a_fault_is_caught(fault):
    rule, severity = faulty.FAULTS[fault]
    target = f"support.faulty:{fault}"
    # Leaks are measured on the worker's own allocator settings.
    needs_worker = severity == "crash" or rule.endswith(".leak")
    report = check(target) if needs_worker else check_here(target, rule)
    caught = [f for f in report.findings if (f.rule, f.severity) == (rule, severity)]
    assert caught, str(report)
    if severity == "note":
        assert report.passed
        assert "the table calls the deleter" in caught[0].message
    else:
        assert report.passed == (severity == "hazard"), str(report)
        assert caught[0].remedy


@pytest.mark.once
@needs_torch("2.10")
def test_torchs_own_table_fails():
    torch_dlpack_ext.uninstall()
    report = check("torch")
    assert not report
    assert ("torch.sign", "wrong value") in {(f.rule, f.severity) for f in report.findings}


@pytest.mark.once
@needs_torch("2.10")
def test_torch_native_is_checked_while_ours_is_attached():
    assert not check_here("torch-native", "torch.sign")
