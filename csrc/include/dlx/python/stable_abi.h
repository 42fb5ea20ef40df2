// What the kit does in one way with all of Python's C API, and in another with Py_LIMITED_API.
#pragma once

#include <Python.h>

#include "../core/config.h"

#if defined(Py_LIMITED_API) && Py_LIMITED_API < 0x030B0000
#error "dlx needs the stable ABI of Python 3.11 or later: set Py_LIMITED_API to 0x030B0000"
#endif

DLX_BEGIN_NAMESPACE
namespace python {

// Whether this thread is known to hold the GIL. The stable ABI cannot tell, so there it is false.
inline bool holds_gil() noexcept {
#ifdef Py_LIMITED_API
  return false;
#else
  // PyGILState_Check() says yes on every thread once a subinterpreter has existed.
#if PY_VERSION_HEX >= 0x030D0000
  const PyThreadState* running = PyThreadState_GetUnchecked();
#else
  const PyThreadState* running = _PyThreadState_UncheckedGet();
#endif
  return running != nullptr && running == PyGILState_GetThisThreadState();
#endif
}

namespace detail {

#ifdef Py_LIMITED_API

inline Py_ssize_t tuple_size(PyObject* tuple) noexcept { return PyTuple_Size(tuple); }
inline PyObject* tuple_item(PyObject* tuple, Py_ssize_t at) noexcept {
  return PyTuple_GetItem(tuple, at);
}
inline PyTypeObject* first_base(PyTypeObject* type) noexcept {
  return static_cast<PyTypeObject*>(PyType_GetSlot(type, Py_tp_base));
}

// `values` are the object, then a value for each of the `keywords`, which may be NULL.
inline PyObject* call_method(PyObject* name, PyObject* const* values, PyObject* keywords) noexcept {
  PyObject* method = PyObject_GetAttr(values[0], name);
  PyObject* none = method != nullptr ? PyTuple_New(0) : nullptr;
  PyObject* named = none != nullptr ? PyDict_New() : nullptr;
  bool ready = named != nullptr;
  for (Py_ssize_t at = 0; ready && keywords != nullptr && at < tuple_size(keywords); ++at) {
    ready = PyDict_SetItem(named, tuple_item(keywords, at), values[1 + at]) == 0;
  }
  PyObject* result = ready ? PyObject_Call(method, none, named) : nullptr;
  Py_XDECREF(named);
  Py_XDECREF(none);
  Py_XDECREF(method);
  return result;
}

// The type must not be immutable.
inline bool set_class_attribute(PyTypeObject* type, const char* name, PyObject* value) noexcept {
  return PyObject_SetAttrString(reinterpret_cast<PyObject*>(type), name, value) == 0;
}

#else

DLX_INLINE Py_ssize_t tuple_size(PyObject* tuple) noexcept { return PyTuple_GET_SIZE(tuple); }
DLX_INLINE PyObject* tuple_item(PyObject* tuple, Py_ssize_t at) noexcept {
  return PyTuple_GET_ITEM(tuple, at);
}
inline PyTypeObject* first_base(PyTypeObject* type) noexcept { return type->tp_base; }

DLX_INLINE PyObject* call_method(PyObject* name, PyObject* const* values,
                                 PyObject* keywords) noexcept {
  return PyObject_VectorcallMethod(name, values, 1, keywords);
}

// Through the dict, since static and immutable types refuse setattr.
inline bool set_class_attribute(PyTypeObject* type, const char* name, PyObject* value) noexcept {
  const bool done = PyDict_SetItemString(type->tp_dict, name, value) == 0;
  PyType_Modified(type);
  return done;
}

#endif

}  // namespace detail
}  // namespace python
DLX_END_NAMESPACE
