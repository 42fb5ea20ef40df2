// The native half of custom_op's result: a base class whose call tries the direct route.
#include <dlx/python/guard.h>

#include <cstddef>
#include <utility>

#include "functions.h"
#include "route_object.h"

#ifndef Py_BEGIN_CRITICAL_SECTION  // before Python 3.13
#define Py_BEGIN_CRITICAL_SECTION(object) {
#define Py_END_CRITICAL_SECTION() }
#endif

namespace torch_dlpack_ext::binding {
namespace {

struct Operator {
  PyObject base;
  vectorcallfunc call;
  // The operator's, and that of its overload `.out`. NULL while calls go through the OpOverload.
  PyObject* routes[2];
};

Operator& as_operator(PyObject* self) { return *reinterpret_cast<Operator*>(self); }

// A call keeps its route alive, since a kernel or another thread may replace that.
DLX_INLINE py::Ref route_of(PyObject* self, bool takes_buffers) {
  py::Ref route;
  Py_BEGIN_CRITICAL_SECTION(self);
  route = py::Ref::share(as_operator(self).routes[takes_buffers ? 1 : 0]);
  Py_END_CRITICAL_SECTION();
  return route;
}

// A name that was built at run time is missed here, and its call gets there through Python.
DLX_INLINE py::Ref route_for_keywords(PyObject* self, PyObject* keywords) {
  if (py::Ref route = route_of(self, /*takes_buffers=*/true)) {
    const op::Signature& signature = RouteObject::of(route.get()).signature;
    for (Py_ssize_t at = PyTuple_GET_SIZE(keywords); at-- > 0;) {
      for (size_t buffer = signature.parameters.size(); buffer-- > signature.first_buffer;) {
        if (PyTuple_GET_ITEM(keywords, at) == signature.parameters[buffer].name) return route;
      }
    }
  }
  return route_of(self, /*takes_buffers=*/false);
}

PyObject* call_operator(PyObject* self, PyObject* const* args, size_t count, PyObject* keywords) {
  if (const py::Ref route = keywords == nullptr ? route_of(self, /*takes_buffers=*/false)
                                                : route_for_keywords(self, keywords)) {
    const char* declined = nullptr;
    PyObject* result = try_route(
        route.get(), op::Given::from(args, PyVectorcall_NARGS(count), keywords), declined);
    if (declined == nullptr) return result;
  }
  // Any other call goes to the OpOverload, which renews a stale route or asks the dispatcher.
  // With keywords, the class's __call__ in Python picks the overload.
  return py::guard([&] {
    static PyObject* const names[] = {py::intern("_overload"), py::intern("__call__")};
    const py::Ref overload =
        py::checked(PyObject_GetAttr(self, names[keywords != nullptr ? 1 : 0]));
    return py::checked(PyObject_Vectorcall(overload.get(), args, count, keywords));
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

PyObject* set_route(PyObject* self, PyObject* args) {
  int takes_buffers = 0;
  PyObject* route = nullptr;
  if (PyArg_ParseTuple(args, "pO", &takes_buffers, &route) == 0) return nullptr;
  PyObject* other = Py_TYPE(route) == RouteObject::type ? Py_NewRef(route) : nullptr;
  Py_BEGIN_CRITICAL_SECTION(self);
  std::swap(as_operator(self).routes[takes_buffers], other);
  Py_END_CRITICAL_SECTION();
  Py_XDECREF(other);
  Py_RETURN_NONE;
}

}  // namespace

// An operator is kept until another of its name replaces it, which takes its route away. So the
// type needs neither a destructor nor the collector.
py::Ref make_operator_type() {
  static PyMethodDef methods[] = {{"_set_route", set_route, METH_VARARGS, nullptr}, {}};
  PyType_Slot slots[] = {
      {Py_tp_new, reinterpret_cast<void*>(new_operator)}, {Py_tp_methods, methods}, {}};
  PyType_Spec spec{"torch_dlpack_ext.Operator", sizeof(Operator), 0,
                   Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
  return py::checked(PyType_FromSpec(&spec));
}

}  // namespace torch_dlpack_ext::binding
