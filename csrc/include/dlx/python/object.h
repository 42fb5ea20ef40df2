// Python references and exceptions as C++ values. Everything here needs the GIL.
#pragma once

#include "stable_abi.h"

#include <cstring>
#include <exception>
#include <string>
#include <utility>

#include "../core/error.h"

DLX_BEGIN_NAMESPACE
namespace python {

// An owned reference.
class Ref {
 public:
  Ref() noexcept = default;
  Ref(const Ref& other) noexcept : object_(other.object_) { Py_XINCREF(object_); }
  Ref(Ref&& other) noexcept : object_(other.release()) {}
  Ref& operator=(Ref other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Ref() { Py_XDECREF(object_); }

  // Takes over the caller's reference. share() adds one.
  static Ref steal(PyObject* object) noexcept { return Ref(object); }
  static Ref share(PyObject* object) noexcept {
    Py_XINCREF(object);
    return Ref(object);
  }

  explicit operator bool() const noexcept { return object_ != nullptr; }
  PyObject* get() const noexcept { return object_; }
  PyObject* release() noexcept { return std::exchange(object_, nullptr); }

 private:
  explicit Ref(PyObject* object) noexcept : object_(object) {}

  PyObject* object_ = nullptr;
};

// A Python exception, taken out of the interpreter so that deleters which run while it
// propagates find no error set.
class PythonError : public std::exception {
 public:
  // Takes the pending exception.
  DLX_COLD PythonError() noexcept {
    if (PyErr_Occurred() == nullptr) {
      PyErr_SetString(PyExc_RuntimeError,
                      "a DLPack producer failed without setting an exception; report it there");
    }
    PyObject* type = nullptr;
    PyObject* value = nullptr;
    PyObject* traceback = nullptr;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    if (traceback != nullptr) PyException_SetTraceback(value, traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    value_ = Ref::steal(value);
  }

  PythonError(const PythonError&) = default;
  PythonError(PythonError&&) = default;
  PythonError& operator=(const PythonError&) = default;
  PythonError& operator=(PythonError&&) = default;

  // Needs no GIL: it may be caught in a slot that was called without one.
  ~PythonError() override {
    if (!value_ || holds_gil()) return;
    const PyGILState_STATE state = PyGILState_Ensure();
    value_ = {};
    PyGILState_Release(state);
  }

  const char* what() const noexcept override { return "a Python exception was raised"; }

  // The exception, borrowed.
  PyObject* value() const noexcept { return value_.get(); }

  bool matches(PyObject* type) const noexcept {
    return PyErr_GivenExceptionMatches(value_.get(), type) != 0;
  }

  // Whether another route may be tried: a BufferError that its producer has not marked final.
  bool allows_fallback() const noexcept {
    if (!matches(PyExc_BufferError)) return false;
    const Ref mark = Ref::steal(PyObject_GetAttrString(value_.get(), kFinal));
    if (!mark) PyErr_Clear();
    return mark.get() != Py_True;
  }

  // Forbids the kit to try another route after this error.
  void mark_final() const noexcept {
    if (PyObject_SetAttrString(value_.get(), kFinal, Py_True) != 0) PyErr_Clear();
  }

  // Keeps `earlier` as this exception's __cause__.
  void follow(const PythonError& earlier) const noexcept {
    if (earlier.value_.get() == value_.get()) return;
    PyException_SetCause(value_.get(), Ref(earlier.value_).release());
  }

  // Puts `context` before its message. An exception that is more than a message stays as it is.
  void prefix_message(const std::string& context) const noexcept {
    const Ref parts = Ref::steal(PyObject_GetAttrString(value_.get(), "args"));
    if (parts && PyTuple_Size(parts.get()) == 1 &&
        PyUnicode_Check(PyTuple_GetItem(parts.get(), 0))) {
      PyObject* text =
          PyUnicode_FromFormat("%s%U", context.c_str(), PyTuple_GetItem(parts.get(), 0));
      const Ref changed = Ref::steal(Py_BuildValue("(N)", text));
      if (changed) PyObject_SetAttrString(value_.get(), "args", changed.get());
    }
    PyErr_Clear();
  }

  // Makes it the pending exception again.
  void restore() const noexcept {
    PyObject* value = Ref(value_).release();
    PyErr_Restore(Ref::share(reinterpret_cast<PyObject*>(Py_TYPE(value))).release(), value,
                  PyException_GetTraceback(value));
  }

 private:
  static constexpr const char* kFinal = "dlpack_final";

  Ref value_;
};

// Owns the result of a C API call, or throws the exception that NULL stands for.
DLX_INLINE Ref checked(PyObject* result) {
  if (DLX_UNLIKELY(result == nullptr)) throw PythonError();
  return Ref::steal(result);
}

// A C function of any calling convention, as PyMethodDef stores it.
template <class Function>
PyCFunction as_method(Function* function) noexcept {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

// An interned string that is never released: meant for a static.
inline PyObject* intern(const char* text) {
  return checked(PyUnicode_InternFromString(text)).release();
}

// Empty where there is no such attribute.
inline Ref optional_attribute(PyObject* object, const char* name) {
  PyObject* value = PyObject_GetAttrString(object, name);
  if (value != nullptr || PyErr_ExceptionMatches(PyExc_AttributeError) == 0) return checked(value);
  PyErr_Clear();
  return {};
}

namespace detail {

using namespace dlx::detail;

// As tp_name: with its module, for a type that is written in C.
DLX_COLD inline std::string type_name(PyTypeObject* type) {
#ifdef Py_LIMITED_API
  // repr(type) is "<class 'module.name'>".
  const auto type_repr = reinterpret_cast<reprfunc>(PyType_GetSlot(&PyType_Type, Py_tp_repr));
  const Ref text = checked(type_repr(reinterpret_cast<PyObject*>(type)));
  const char* utf8 = PyUnicode_AsUTF8AndSize(text.get(), nullptr);
  if (utf8 == nullptr) throw PythonError();
  const std::string quoted = std::strchr(utf8, '\'') + 1;
  return quoted.substr(0, quoted.rfind('\''));
#else
  return type->tp_name;
#endif
}
inline std::string type_name(PyObject* object) { return type_name(Py_TYPE(object)); }

// Whether the name of the type, or of one of its first bases, starts with `prefix`.
inline bool derives_from(PyTypeObject* type, const char* prefix) {
  for (; type != nullptr; type = first_base(type)) {
    if (type_name(type).rfind(prefix, 0) == 0) return true;
  }
  return false;
}
inline bool derives_from(PyObject* object, const char* prefix) {
  return derives_from(Py_TYPE(object), prefix);
}

}  // namespace detail

}  // namespace python
DLX_END_NAMESPACE
