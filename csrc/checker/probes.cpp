// Raw calls for the conformance checker. ctypes loses a slot's return code when it sets an error.
// A module of its own, which needs no torch and which only the checker loads.
#include <Python.h>

#include <atomic>
#include <cstdint>

#include <dlx/core/abi.h>

namespace {

using Address = unsigned long long;  // the format "K"

// (return code, the pending exception or None)
PyObject* outcome(int code) {
  PyObject* type = nullptr;
  PyObject* value = nullptr;
  PyObject* traceback = nullptr;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  Py_XDECREF(type);
  Py_XDECREF(traceback);
  return Py_BuildValue("iN", code, value != nullptr ? value : Py_NewRef(Py_None));
}

void count_call(DLManagedTensorVersioned* managed) {
  static_cast<std::atomic<int64_t>*>(managed->manager_ctx)->fetch_add(1);
}

PyObject* call_slot(PyObject* /*self*/, PyObject* args) {
  Address slot = 0;
  Address in = 0;
  Address out = 0;
  if (PyArg_ParseTuple(args, "KKK", &slot, &in, &out) == 0) return nullptr;
  const auto call = reinterpret_cast<int (*)(void*, void*)>(slot);
  return outcome(call(reinterpret_cast<void*>(in), reinterpret_cast<void*>(out)));
}

PyObject* call_stream_slot(PyObject* /*self*/, PyObject* args) {
  Address slot = 0;
  Address out = 0;
  int type = 0;
  int id = 0;
  if (PyArg_ParseTuple(args, "KiiK", &slot, &type, &id, &out) == 0) return nullptr;
  const auto call = reinterpret_cast<int (*)(DLDeviceType, int32_t, void**)>(slot);
  return outcome(call(static_cast<DLDeviceType>(type), id, reinterpret_cast<void**>(out)));
}

PyObject* counting_deleter(PyObject* /*self*/, PyObject* /*unused*/) {
  return PyLong_FromVoidPtr(reinterpret_cast<void*>(count_call));
}

PyMethodDef methods[] = {{"call_slot", call_slot, METH_VARARGS, nullptr},
                         {"call_stream_slot", call_stream_slot, METH_VARARGS, nullptr},
                         {"counting_deleter", counting_deleter, METH_NOARGS, nullptr},
                         {}};
PyModuleDef_Slot slots[] = {
#ifdef Py_GIL_DISABLED
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_probes", nullptr, 0, methods, slots, {}, {}, {}};

}  // namespace

// NOLINTNEXTLINE(bugprone-reserved-identifier)
PyMODINIT_FUNC PyInit__probes() { return PyModuleDef_Init(&definition); }
