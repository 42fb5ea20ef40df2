// The native half of custom_op's result: a base class whose call tries the direct route.
#include "functions.h"

#include <atomic>
#include <cstddef>
#include <memory>

#include <dlx/python/guard.h>

#include "../operator/direct_route.h"
#include "../operator/route_guard.h"
#include "native_method.h"

namespace torch_dlpack_ext::binding {
namespace {

namespace py = dlx::python;

// A call keeps its route alive, since a kernel or another thread may replace that. Without a GIL
// the count would need a lock, so there a route is never freed.
struct CountedRoute : op::DirectRoute {
  using DirectRoute::DirectRoute;
#ifdef Py_GIL_DISABLED
  void keep() noexcept {}
  void drop() noexcept {}
#else
  DLX_INLINE void keep() noexcept { ++users; }
  DLX_INLINE void drop() noexcept {
    if (DLX_UNLIKELY(--users == 0)) delete this;
  }
  size_t users = 1;
#endif
};

struct Dropper {
  DLX_INLINE void operator()(CountedRoute* route) const noexcept { route->drop(); }
};

struct Operator {
  PyObject base;
  vectorcallfunc call;
  std::atomic<CountedRoute*> route;   // NULL while all calls are registered ones
  std::atomic<CountedRoute*> latest;  // owned
};

Operator& as_operator(PyObject* self) { return *reinterpret_cast<Operator*>(self); }

// `otherwise` makes the registered call.
template <class Otherwise>
DLX_INLINE PyObject* call_either(const Operator& self, PyObject* const* args, size_t flagged_count,
                                 PyObject* keywords, const Otherwise& otherwise) {
  if (CountedRoute* route = self.route.load(std::memory_order_acquire)) {
    route->keep();
    const std::unique_ptr<CountedRoute, Dropper> kept(route);
    try {
      if (py::Ref result = route->call(args, PyVectorcall_NARGS(flagged_count), keywords)) {
        return result.release();
      }
    } catch (const c10::Error& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what_without_backtrace());
      return nullptr;
    } catch (...) {
      py::raise_in_python();
      return nullptr;
    }
  }
  return otherwise();
}

PyObject* call_operator(PyObject* self, PyObject* const* args, size_t count, PyObject* keywords) {
  return call_either(as_operator(self), args, count, keywords, [&] {
    return py::guard([&] {
      static PyObject* const name = py::intern("_opoverload");
      const py::Ref overload = py::checked(PyObject_GetAttr(self, name));
      return py::checked(PyObject_Vectorcall(overload.get(), args, count, keywords));
    });
  });
}

PyObject* new_operator(PyTypeObject* type, PyObject* /*args*/, PyObject* /*keywords*/) {
  // Dynamo traces the __call__ that the class has in Python. All other callers come here.
  type->tp_vectorcall_offset = offsetof(Operator, call);
  type->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL;
  PyObject* self = type->tp_alloc(type, 0);
  if (self != nullptr) as_operator(self).call = call_operator;
  return self;
}

PyObject* set_route(PyObject* self, PyObject* description) {
  return py::guard([&] {
    CountedRoute* fresh = description == Py_None ? nullptr : new CountedRoute(description);
    as_operator(self).route = nullptr;
    if (CountedRoute* old = as_operator(self).latest.exchange(fresh)) old->drop();
    return py::Ref::share(Py_None);
  });
}

PyObject* enable_route(PyObject* self, PyObject* enabled) {
  as_operator(self).route = enabled == Py_True ? as_operator(self).latest.load() : nullptr;
  Py_RETURN_NONE;
}

PyObject* is_route_current(PyObject* self, PyObject* /*unused*/) {
  const op::DirectRoute* route = as_operator(self).latest;
  return PyBool_FromLong(route == nullptr || route->is_current() ? 1 : 0);
}

// Stands in for the function through which the OpOverload calls the dispatcher.
PyObject* shortcut(PyObject* self, PyObject* original) {
  const vectorcallfunc call = [](PyObject* callable, PyObject* const* args, size_t count,
                                 PyObject* keywords) {
    const auto& method = *reinterpret_cast<NativeMethod*>(callable);
    return call_either(as_operator(method.state), args, count, keywords,
                       [&] { return PyObject_Vectorcall(method.original, args, count, keywords); });
  };
  return py::guard([&] {
    return NativeMethod::create(NativeMethod::Kind::kFunction, call, original,
                                py::Ref::share(self));
  });
}

}  // namespace

PyObject* operator_type(PyObject* /*self*/, PyObject* /*unused*/) {
  static PyMethodDef methods[] = {{"_set_route", set_route, METH_O, nullptr},
                                  {"_enable_route", enable_route, METH_O, nullptr},
                                  {"_is_route_current", is_route_current, METH_NOARGS, nullptr},
                                  {"_shortcut", shortcut, METH_O, nullptr},
                                  {}};
  PyType_Slot slots[] = {
      {Py_tp_new, reinterpret_cast<void*>(new_operator)}, {Py_tp_methods, methods}, {}};
  PyType_Spec spec{"torch_dlpack_ext.Operator", sizeof(Operator), 0,
                   Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
  return PyType_FromSpec(&spec);
}

PyObject* unless_frames_are_hooked(PyObject* /*self*/, PyObject* args) {
  PyObject* usual = nullptr;
  PyObject* hooked = nullptr;
  if (PyArg_ParseTuple(args, "OO", &usual, &hooked) == 0) return nullptr;
  const vectorcallfunc call = [](PyObject* callable, PyObject* const* given, size_t count,
                                 PyObject* keywords) {
    const auto& method = *reinterpret_cast<NativeMethod*>(callable);
    return py::guard([&] {
      PyObject* chosen = op::is_frame_evaluation_hooked() ? method.state : method.original;
      return py::checked(PyObject_Vectorcall(chosen, given, count, keywords));
    });
  };
  return py::guard([&] {
    return NativeMethod::create(NativeMethod::Kind::kFunction, call, usual, py::Ref::share(hooked));
  });
}

PyObject* tvm_ffi_relay(PyObject* /*self*/, PyObject* /*unused*/) {
  return PyLong_FromVoidPtr(reinterpret_cast<void*>(op::NativeFunction::relay));
}

}  // namespace torch_dlpack_ext::binding
