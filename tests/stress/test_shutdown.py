"""Exports and imports that are alive when the interpreter exits."""

import pytest

from support import run_python, threads_library

pytestmark = pytest.mark.contract

PRELUDE = """
import ctypes, sys, numpy, torch, torch_dlpack_ext
from torch_dlpack_ext.conformance._raw import DLTensor, Foreign, Table
table, threads = Table.of(torch.Tensor), ctypes.CDLL({path!r})

def with_storage_object():
    tensor = torch.ones(3)
    tensor.untyped_storage().label = "python"
    return tensor

MAKERS = (lambda: torch.ones(3), with_storage_object, lambda: torch.from_numpy(numpy.ones(3)))
def exports(count):
    made = [table.export(make()).value for _ in range(count) for make in MAKERS]
    return [*made, table.allocate(DLTensor.make((3,))).value]
"""

SCENARIOS = {
    "alive at exit": """
kept = exports(1), table.import_(Foreign().managed), torch_dlpack_ext.from_dlpack(numpy.ones(3))
sys.capsules = [torch_dlpack_ext.to_dlpack(make()) for make in MAKERS]
sys.round_trips = [table.import_(managed) for managed in exports(1)]
""",
    "deleted after exit": """
for managed in exports(1):
    threads.delete_at_exit(ctypes.byref(managed))
""",
    "deleted by other threads during exit": """
for _ in range(4):
    made = exports(1000)
    threads.delete_slowly((ctypes.c_void_p * len(made))(*map(ctypes.addressof, made)), len(made))
""",
    "daemon threads still converting": """
import threading, time
array = numpy.ones((20, 20))[::-1]
def work():
    kept = []  # torch itself aborts if the exit finds a daemon thread freeing any tensor
    while True:
        kept.append(torch_dlpack_ext.from_dlpack(array))
for _ in range(2):
    threading.Thread(target=work, daemon=True).start()
time.sleep(0.1)
""",
}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_exit_is_clean(scenario):
    prelude = PRELUDE.format(path=threads_library(with_gil=False)._name)
    result = run_python(prelude + SCENARIOS[scenario] + "print('done')")
    assert (result.stdout, result.stderr) == ("done\n", "")
