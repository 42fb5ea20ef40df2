// A table whose slots call a Python function: script(slot name, first, second, ...) -> int, with
// pointers as ints. An exception becomes -1, which ctypes callbacks cannot do.
#include <Python.h>

#include <cstdint>

#include <dlx/core/abi.h>

namespace {

PyObject* script = nullptr;

template <class... Arguments>
int forward(const char* slot, Arguments... arguments) {
  const PyGILState_STATE state = PyGILState_Ensure();
  const intptr_t values[4] = {reinterpret_cast<intptr_t>(arguments)...};
  PyObject* result =
      PyObject_CallFunction(script, "snnnn", slot, values[0], values[1], values[2], values[3]);
  const int code = result != nullptr ? static_cast<int>(PyLong_AsLong(result)) : -1;
  Py_XDECREF(result);
  PyGILState_Release(state);
  return code;
}

const DLPackExchangeAPI kTable{{dlx::kVersion, nullptr},
                               [](auto... arguments) { return forward("allocate", arguments...); },
                               [](auto... arguments) { return forward("export", arguments...); },
                               [](auto... arguments) { return forward("import_", arguments...); },
                               [](auto... arguments) { return forward("borrow", arguments...); },
                               [](DLDeviceType type, int32_t id, void** out) {
                                 return forward("stream", static_cast<intptr_t>(type),
                                                static_cast<intptr_t>(id), out);
                               }};

}  // namespace

extern "C" const DLPackExchangeAPI* scripted_table(PyObject* function) {
  script = Py_NewRef(function);
  return &kTable;
}
