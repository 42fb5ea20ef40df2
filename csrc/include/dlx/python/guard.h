// The boundary that no C++ exception crosses.
#pragma once

#include "object.h"

#include <chrono>
#include <cstring>
#include <exception>
#include <new>
#include <thread>
#ifdef __GLIBCXX__
#include <cxxabi.h>
#endif

#include "../core/error.h"

DLX_BEGIN_NAMESPACE
namespace python {

namespace detail {

inline void set_error(ErrorKind kind, const char* message) noexcept {
  PyObject* const types[] = {PyExc_BufferError, PyExc_TypeError, PyExc_ValueError,
                             PyExc_MemoryError, PyExc_RuntimeError};
  PyErr_Clear();
  const auto length = static_cast<Py_ssize_t>(std::strlen(message));
  const Ref text = Ref::steal(PyUnicode_DecodeUTF8(message, length, "replace"));
  if (text) PyErr_SetObject(types[static_cast<int>(kind)], text.get());
}

// Inside a catch block: passes the exception's kind and message to `report`.
template <class Report>
#ifdef __GLIBCXX__
__attribute__((no_sanitize("null")))  // a forced unwind has no object to bind to
#endif
void describe_exception(const Report& report) noexcept {
  try {
    throw;
#ifdef __GLIBCXX__
  } catch (const abi::__forced_unwind&) {
    // Python is ending a daemon thread at shutdown. Unwinding further would abort the process.
    for (;;) std::this_thread::sleep_for(std::chrono::hours(1));
#endif
  } catch (const Error& error) {
    report(error.kind(), error.what());
  } catch (const std::bad_alloc&) {
    report(ErrorKind::kMemory, "out of memory; free some, or ask for a smaller tensor");
  } catch (const std::exception& error) {
    report(ErrorKind::kRuntime, error.what());
  } catch (...) {
    report(ErrorKind::kRuntime, "an unknown C++ exception was thrown");
  }
}

}  // namespace detail

// Inside a catch block: makes the exception Python's pending one.
DLX_COLD inline void raise_in_python() noexcept {
  try {
    throw;
  } catch (const PythonError& error) {
    error.restore();
  } catch (...) {
    detail::describe_exception(detail::set_error);
  }
}

// Runs the body of a C API function: it returns a Ref, and whatever it throws becomes NULL with
// a Python exception set. `set_pending` sets it, from inside a catch block.
template <void (*set_pending)() noexcept = raise_in_python, class Body>
DLX_INLINE PyObject* guard(const Body& body) noexcept {
  try {
    return body().release();
  } catch (...) {
    set_pending();
    return nullptr;
  }
}

}  // namespace python
DLX_END_NAMESPACE
