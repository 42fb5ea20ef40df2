// As much of the library as the loader needs to load it. MinGW cannot link to Windows' torch.
#include <Python.h>

#include "../../../csrc/operator/route/thread_stack.h"

namespace {

PyObject* self_test(PyObject* /*module*/, PyObject* /*unused*/) { Py_RETURN_NONE; }

// Recurses until the real library's guard stops it, and returns the number of KiB that it used.
__attribute__((noinline)) long descend() {
  volatile char frame[1024] = {1};
  if (torch_dlpack_ext::op::is_stack_nearly_full()) return 0;
  const long below = descend();
  return below + frame[0];
}

PyObject* fill_stack(PyObject* /*module*/, PyObject* /*unused*/) {
  return PyLong_FromLong(descend());
}

PyMethodDef methods[] = {{"self_test", self_test, METH_NOARGS, nullptr},
                         {"fill_stack", fill_stack, METH_NOARGS, nullptr},
                         {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", KEY, -1, methods};

}  // namespace

PyMODINIT_FUNC PyInit__native() { return PyModule_Create(&definition); }
