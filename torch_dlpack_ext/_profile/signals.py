"""Passes the signals that the profile command gets on to its program, each once.

Ctrl-C goes to the whole process group, so the program has it already. `kill PID` goes to the
command alone. To tell them apart, the command asks a witness: a third process in the group.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import time

_NAMES = ("SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP", "SIGALRM", "SIGUSR1", "SIGUSR2")
# The signals are blocked in the witness, so those sent to the group stay pending until it is asked.
# Its input ends only if the command was killed. Then it kills the program, and removes the folder.
_WITNESS = """
import os, shutil, signal, sys
for number in map(int, sys.stdin):
    print(number in signal.sigpending() and signal.sigwait([number]) == number, flush=True)
os.kill(int(sys.argv[1]), signal.SIGKILL)
shutil.rmtree(sys.argv[2], ignore_errors=True)
"""
# A supervisor such as systemd signals the processes one by one. This is the time that it gets.
_PAUSE_SECONDS = 0.05


def wait_passing_signals(program: subprocess.Popen[bytes], words: list[str], folder: str) -> int:
    """Returns the program's exit code. The command ignores these signals afterwards.

    The witness gets the `words` of the program's command line, so that `pkill -f` finds it too.
    """
    numbers = [number for number in signal.Signals if number.name in _NAMES]
    received: dict[int, None] = {}  # a set that keeps its order
    for number in numbers:
        signal.signal(number, lambda sent, _: received.setdefault(sent))
    if sys.platform == "win32":  # There, only the console sends signals, and it sends them to all.
        return program.wait()

    mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    command = [sys.executable, "-ISc", _WITNESS, str(program.pid), folder, *words]
    with subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as witness:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        assert witness.stdin and witness.stdout
        # A blocking wait would sleep through a signal that the system gives to another thread.
        while program.poll() is None:
            due = [*received]
            time.sleep(_PAUSE_SECONDS)
            for sent in due:
                del received[sent]
                witness.stdin.write(b"%d\n" % sent)
                is_to_group = witness.stdout.readline() == b"True\n"
                with contextlib.suppress(ProcessLookupError):  # The program has just ended.
                    if not is_to_group or os.getpgid(program.pid) != os.getpgrp():
                        program.send_signal(sent)
        witness.kill()
    return program.returncode


def end_like_program(code: int) -> int:
    """Dies of the program's SIGINT or SIGTERM, which ends a shell's loop. Else returns its code."""
    if -code in (signal.SIGINT, signal.SIGTERM):
        signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    return code if code >= 0 else 128 - code
