"""A program under the profile command gets each signal once, as it would under `python`."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support import environment

pytestmark = [pytest.mark.once, pytest.mark.linux]

NAMES = ["SIGINT", "SIGQUIT", "SIGHUP", "SIGALRM", "SIGUSR1"]
# Prints the name of each signal that its arguments name.
PROGRAM = """
import os, signal, sys, time
for name in sys.argv[1:]:
    signal.signal(signal.Signals[name], lambda _, __, name=name: os.write(1, f"{name}\\n".encode()))
time.sleep(1)
os.write(1, b"ready\\n")
for _ in range(1200):
    time.sleep(0.05)
os.write(1, b"left running\\n")
"""
# torch and NumPy start threads in the command on most machines. This starts one on all.
SITECUSTOMIZE = """
import threading
threading.Thread(target=threading.Event().wait, daemon=True).start()
"""


def assert_nothing_else_arrives(command):
    """The command passes this signal on after those that it got earlier."""
    command.send_signal(signal.SIGUSR2)
    assert command.stdout.readline() == "SIGUSR2\n"


@contextlib.contextmanager
def profiled(folder, handled, start=(), first_line=""):
    (folder / "waits.py").write_text(first_line + PROGRAM)
    (folder / "sitecustomize.py").write_text(SITECUSTOMIZE)
    program = ["waits.py", "SIGUSR2", *handled]
    with subprocess.Popen(
        [*start, sys.executable, "-m", "torch_dlpack_ext", "profile", *program],
        env=environment(TMPDIR=folder, PYTHONPATH=folder),
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as command:
        assert command.stdout.readline() == "ready\n"
        assert_nothing_else_arrives(command)
        yield command
    assert not [*folder.glob("torch_dlpack_ext-*")]


def to_another_thread(pid, number):
    """Linux may give a signal to any thread of the process, and prefers the one that is named."""
    threads = {int(path.name) for path in Path(f"/proc/{pid}/task").iterdir()}
    os.kill(max(threads - {pid}), number)


def by_script_name(pid, number):
    """As `pkill -f waits.py` does, but only in the command's session."""
    found = []
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.getsid(int(path.name)) == pid and b"waits.py" in (path / "cmdline").read_bytes():
                found.append(int(path.name))
    # The command comes last, so that a pause of this process cannot outlast the command's.
    for process in sorted(found, key=lambda process: process == pid):
        os.kill(process, number)


@pytest.mark.parametrize(
    ("options", "ways"),
    [
        ({}, [os.killpg, os.kill, to_another_thread, by_script_name]),
        ({"start": ["nohup"]}, [os.killpg, os.kill]),
        ({"first_line": "import os; os.setpgrp()"}, [os.killpg, os.kill]),
    ],
    ids=["plain", "nohup", "own group"],
)
def test_each_signal_reaches_the_program_once(tmp_path, options, ways):
    with profiled(tmp_path, NAMES, **options) as command:
        for send in ways:
            for name in NAMES:
                send(command.pid, signal.Signals[name])
                assert command.stdout.readline() == f"{name}\n"
            assert_nothing_else_arrives(command)
        command.terminate()
        assert command.stdout.read().startswith("The profile saw")
    assert command.returncode == -signal.SIGTERM


def test_a_signal_to_the_group_does_not_hide_another_to_the_command_alone(tmp_path):
    with profiled(tmp_path, ["SIGHUP"], ["nohup"]) as command:
        command.terminate()
        os.killpg(command.pid, signal.SIGHUP)
        assert "The profile saw" in command.stdout.read()
    assert command.returncode == -signal.SIGTERM


def test_ctrl_c_that_ends_the_reader_of_the_output_leaves_the_report(tmp_path):
    restore = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    with profiled(tmp_path, [], first_line=restore) as command:
        command.stdout.close()
        os.killpg(command.pid, signal.SIGINT)
        assert "KeyboardInterrupt\nThe profile saw" in command.stderr.read()
    assert command.returncode == -signal.SIGINT


def test_a_killed_command_leaves_neither_program_nor_folder(tmp_path):
    with profiled(tmp_path, []) as command:
        command.kill()
        assert command.communicate()[0] == ""
