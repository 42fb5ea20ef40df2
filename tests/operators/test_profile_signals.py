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

# Prints the name of each signal, but for the SIGTERM that ends it.
PROGRAM = """
import os, signal, time
for name in "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2":
    signal.signal(signal.Signals[name], lambda _, __, name=name: os.write(1, f"{name}\\n".encode()))
time.sleep(0.5)
print("ready", flush=True)
time.sleep(60)
"""
# torch and NumPy start threads in the command on most machines. This starts one on all.
SITECUSTOMIZE = """
import threading
threading.Thread(target=threading.Event().wait, daemon=True).start()
"""


def assert_nothing_else_arrives(command):
    """The command passes this signal on after any other of these tests that it has got."""
    command.send_signal(signal.SIGUSR2)
    assert command.stdout.readline() == "SIGUSR2\n"


@contextlib.contextmanager
def profiled(folder, *start):
    (folder / "waits.py").write_text(PROGRAM)
    (folder / "sitecustomize.py").write_text(SITECUSTOMIZE)
    with subprocess.Popen(
        [*start, sys.executable, "-m", "torch_dlpack_ext", "profile", "waits.py"],
        env=environment(TMPDIR=folder, PYTHONPATH=folder),
        cwd=folder,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as command:
        assert command.stdout.readline() == "ready\n"
        assert_nothing_else_arrives(command)
        yield command
        assert "The profile saw" in command.stdout.read()
    assert command.returncode == 128 + signal.SIGTERM
    assert not [*folder.glob("torch_dlpack_ext-*")]


def to_another_thread(pid, number):
    """Linux may give a signal to any thread of the process, and prefers the one that is named."""
    threads = {int(path.name) for path in Path(f"/proc/{pid}/task").iterdir()}
    os.kill(max(threads - {pid}), number)


@pytest.mark.parametrize("start", [[], ["nohup"]])
def test_each_signal_reaches_the_program_once(tmp_path, start):
    with profiled(tmp_path, *start) as command:
        for send in os.killpg, os.kill, to_another_thread:
            for name in "SIGINT", "SIGHUP", "SIGUSR1":
                send(command.pid, signal.Signals[name])
                assert command.stdout.readline() == f"{name}\n"
            assert_nothing_else_arrives(command)
        command.terminate()


def test_a_signal_to_the_group_does_not_hide_another_to_the_command_alone(tmp_path):
    with profiled(tmp_path, "nohup") as command:
        command.terminate()
        os.killpg(command.pid, signal.SIGHUP)
        assert command.wait() == 128 + signal.SIGTERM
