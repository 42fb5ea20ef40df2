#include "route_object.h"

#include <dlx/python/guard.h>

#include <memory>
#include <string_view>

#include "../route/boxed.h"
#include "functions.h"

namespace torch_dlpack_ext::binding {
namespace {

RouteObject& as_route(PyObject* self) { return *reinterpret_cast<RouteObject*>(self); }

PyObject* new_route(PyTypeObject* type, PyObject* args, PyObject* /*keywords*/) {
  PyObject* description = nullptr;
  if (PyArg_ParseTuple(args, "O", &description) == 0) return nullptr;
  return py::guard<raise_from_operator>([&] {
    const py::Ref kept = py::checked(PyList_New(0));
    // The route borrows the list's items, so the collector must not clear the list. The route shows
    // those items to the collector itself.
    PyObject_GC_UnTrack(kept.get());
    const op::Reader spec(description, kept.get());
    auto route = std::make_unique<op::Route>(op::find_operator(spec), spec);
    py::Ref self = py::checked(type->tp_alloc(type, 0));
    as_route(self.get()).route = route.release();
    as_route(self.get()).kept = py::Ref(kept).release();
    return self;
  });
}

void destroy_route(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  PyObject_GC_UnTrack(self);
  delete as_route(self).route;
  Py_XDECREF(as_route(self).kept);
  type->tp_free(self);
  Py_DECREF(type);
}

// Like a tuple, a route cannot be cleared. The objects that lead back to it can.
int traverse_route(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  PyObject* kept = as_route(self).kept;
  return kept != nullptr ? PyList_Type.tp_traverse(kept, visit, arg) : 0;
}

PyObject* decide_route(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* names) {
  return py::guard<raise_from_operator>([&] {
    constexpr const char* kNames[] = {"direct", "gradient", "boxed", "registered"};
    const op::Route& route = RouteObject::of(self);
    const auto given = op::Given::from(args, count, names);
    op::Decision decision{op::RouteKind::kRegistered, op::Decision::kNoPythonKernel};
    if (!route.is_only_boxed) {
      op::Call call(route);
      decision = op::Decider(call).decide(given);
    }
    if (decision.reason == op::Decision::kNoPythonKernel) {
      decision = op::BoxedCall(route).decide(given);
    }
    return py::checked(Py_BuildValue("(szi)", kNames[static_cast<int>(decision.kind)],
                                     decision.reason, decision.argument));
  });
}

// The first argument makes the call where the route declines it.
PyObject* run_route(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* names) {
  if (count == 0) return PyErr_Format(PyExc_TypeError, "run() needs a function");
  const char* declined = nullptr;
  PyObject* result = try_any_route(self, op::Given::from(args + 1, count - 1, names), declined);
  return declined == nullptr ? result : PyObject_Vectorcall(args[0], args + 1, count - 1, names);
}

PyObject* exchange_kernel(PyObject* self, PyObject* args) {
  const char* device_type = nullptr;
  PyObject* current = nullptr;
  PyObject* replacement = nullptr;
  if (PyArg_ParseTuple(args, "sOO", &device_type, &current, &replacement) == 0) return nullptr;
  const op::Route& route = RouteObject::of(self);
  const op::Lane& lane = std::string_view(device_type) == "cpu" ? route.cpu : route.cuda;
  if (route.is_alive->load()) lane.watched.exchange_kernel(current, replacement);
  Py_RETURN_NONE;
}

PyObject* is_route_alive(PyObject* self, PyObject* /*unused*/) {
  return PyBool_FromLong(RouteObject::of(self).is_alive->load() ? 1 : 0);
}

}  // namespace

void raise_from_operator() noexcept {
  try {
    throw;
  } catch (const c10::Error& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what_without_backtrace());
  } catch (...) {
    py::raise_in_python();
  }
}

PyObject* try_route(PyObject* route, const op::Given& given, const char*& declined) noexcept {
  return py::guard<raise_from_operator>([&]() DLX_INLINE_LAMBDA {
    op::Call call(RouteObject::of(route));
    const op::Decision decision = op::Decider(call).decide(given);
    if (decision.kind != op::RouteKind::kRegistered) return op::run(call, decision.kind);
    declined = decision.reason;
    return py::Ref();
  });
}

PyObject* try_boxed_route(PyObject* route, const op::Given& given, const char*& declined) noexcept {
  declined = nullptr;
  return py::guard<raise_from_operator>([&]() DLX_INLINE_LAMBDA {
    op::BoxedCall call(RouteObject::of(route));
    declined = call.decide(given).reason;
    return declined == nullptr ? call.run() : py::Ref();
  });
}

py::Ref make_route_type() {
  static PyMethodDef methods[] = {
      {"decide", py::as_method(decide_route), METH_FASTCALL | METH_KEYWORDS, nullptr},
      {"run", py::as_method(run_route), METH_FASTCALL | METH_KEYWORDS, nullptr},
      {"exchange_kernel", exchange_kernel, METH_VARARGS, nullptr},
      {"is_alive", is_route_alive, METH_NOARGS, nullptr},
      {}};
  PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(new_route)},
                         {Py_tp_dealloc, reinterpret_cast<void*>(destroy_route)},
                         {Py_tp_traverse, reinterpret_cast<void*>(traverse_route)},
                         {Py_tp_methods, methods},
                         {}};
  PyType_Spec spec{"torch_dlpack_ext.Route", sizeof(RouteObject), 0,
                   Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_IMMUTABLETYPE, slots};
  py::Ref type = py::checked(PyType_FromSpec(&spec));
  RouteObject::type = reinterpret_cast<PyTypeObject*>(py::Ref(type).release());
  return type;
}

}  // namespace torch_dlpack_ext::binding
