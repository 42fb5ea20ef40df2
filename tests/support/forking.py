"""A pytest plugin that runs each test in a forked child.

A crash or a hang then fails one test, and no test sees another's changes to torch.
pytest-forked does the same, but cannot pass on the reports of pytest 9.2.

Windows has no fork, and on macOS the system's frameworks are not safe after one. There, and with
--spawn, each test gets a new interpreter instead, which takes seconds.
"""

import gc
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import pytest
from _pytest.runner import runtestprotocol

TIME_LIMIT_S = 900


def pytest_addoption(parser):
    spawn = {"action": "store_true", "default": sys.platform != "linux"}
    parser.addoption("--spawn", **spawn, help="start a new interpreter for each test")
    parser.addoption(
        "--spawned", type=Path, help="used by --spawn: a folder with the one test's id"
    )


def _run(item, results):
    reports = runtestprotocol(item, log=False)
    serialize = item.config.hook.pytest_report_to_serializable
    pickle.dump([serialize(config=item.config, report=report) for report in reports], results)
    results.flush()


def _run_in_child(item, results):
    try:
        signal.alarm(TIME_LIMIT_S)
        gc.freeze()  # or each collection would walk, and so copy, all of the parent's objects
        _run(item, results)
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _fork(item, folder):
    """Returns the child's exit code, and what it printed."""
    with open(folder / "reports", "wb") as results:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about BLAS's idle threads
            child = os.fork()
        if child == 0:
            _run_in_child(item, results)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    capture = item.config.pluginmanager.getplugin("capturemanager")
    return code, capture.read_global_capture().err if code != 0 else ""


def _spawn(item, folder):
    # In a file, since pytest's command line cannot spell every id.
    (folder / "id").write_text(item.nodeid, encoding="utf-8")
    command = [sys.executable, "-m", "pytest", item.path, f"--spawned={folder}"]
    command += [f"--basetemp={folder / 'tmp'}", "-pno:cacheprovider"]
    try:
        child = subprocess.run(command, capture_output=True, timeout=TIME_LIMIT_S)
    except subprocess.TimeoutExpired:
        return 1, "it ran out of time"
    return child.returncode, (child.stdout + child.stderr).decode(errors="replace")


def _reports_of(item):
    start = _spawn if item.config.getoption("spawn") else _fork
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        code, output = start(item, Path(name))
        if code != 0:
            message = f"the test's process ended with code {code}\n{output[-6000:]}"
            return [pytest.TestReport(item.nodeid, item.location, {}, "failed", message, "call")]
        reports = pickle.loads(Path(name, "reports").read_bytes())
    load = item.config.hook.pytest_report_from_serializable
    return [load(config=item.config, data=data) for data in reports]


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    if folder := session.config.getoption("spawned"):
        wanted = (folder / "id").read_text(encoding="utf-8")
        (item,) = (item for item in session.items if item.nodeid == wanted)
        with open(folder / "reports", "wb") as results:
            _run(item, results)
        return True


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item):
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    for report in _reports_of(item):
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True
