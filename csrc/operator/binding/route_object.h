// A Route as a Python object, and trying a call on it.
#pragma once

#include "../route/decide.h"
#include "../route/run.h"

namespace torch_dlpack_ext::binding {

struct RouteObject {
  PyObject base;
  op::Route* route;  // NULL only while it is being made
  PyObject* kept;    // a list of all that `route` borrows

  static inline PyTypeObject* type = nullptr;

  DLX_INLINE static const op::Route& of(PyObject* object) noexcept {
    return *reinterpret_cast<RouteObject*>(object)->route;
  }
};

// Inside a catch block: makes the exception Python's pending one, torch's too.
DLX_COLD void raise_from_operator() noexcept;

// Runs the call, unless it must take the registered route. Then nothing has been done, and
// `declined` is set to the reason. NULL with an exception set on failure. Not inlined, so that a
// call's stack is free again before the registered route begins.
DLX_NOINLINE PyObject* try_route(PyObject* route, const op::Given& given,
                                 const char*& declined) noexcept;
// The same for the boxed route.
DLX_NOINLINE PyObject* try_boxed_route(PyObject* route, const op::Given& given,
                                       const char*& declined) noexcept;

// For someone else's operator, which may have C++ kernels.
DLX_INLINE PyObject* try_any_route(PyObject* route, const op::Given& given,
                                   const char*& declined) noexcept {
  if (!RouteObject::of(route).is_only_boxed) {
    PyObject* result = try_route(route, given, declined);
    if (declined != op::Decision::kNoPythonKernel) return result;
  }
  return try_boxed_route(route, given, declined);
}

}  // namespace torch_dlpack_ext::binding
