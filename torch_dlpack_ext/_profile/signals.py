"""Passes the signals that the profile command gets on to its program, each once.

Ctrl-C goes to the whole process group, so the program has it already. `kill PID` goes to the
command alone. To tell them apart, the command asks a witness: a third process in the group.
"""

from __future__ import annotations

import signal
import subprocess
import sys
import time

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
# The signals are blocked in the witness, so those sent to the group stay pending until it is asked.
_WITNESS = """
import signal, sys
for number in map(int, sys.stdin):
    print(number in signal.sigpending() and signal.sigwait([number]) == number, flush=True)
"""
# A supervisor such as systemd signals the processes one by one. This is the time that it gets.
_PAUSE_SECONDS = 0.05


def wait_passing_signals(program: subprocess.Popen[bytes]) -> int:
    """Returns the program's exit code. The command ignores these signals afterwards."""
    numbers = [number for number in signal.Signals if number.name in _NAMES]
    received: set[int] = set()
    for number in numbers:
        signal.signal(number, lambda sent, _: received.add(sent))
    if sys.platform == "win32":  # There, only the console sends signals, and it sends them to all.
        return program.wait()

    mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    command = [sys.executable, "-ISc", _WITNESS]
    with subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as witness:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        assert witness.stdin and witness.stdout
        # A blocking wait would sleep through a signal that the system gives to another thread.
        while program.poll() is None:
            due = sorted(received)
            time.sleep(_PAUSE_SECONDS)
            for sent in due:
                received.remove(sent)
                witness.stdin.write(b"%d\n" % sent)
                if witness.stdout.readline() != b"True\n":
                    program.send_signal(sent)
    return program.returncode
