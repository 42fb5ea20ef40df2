// The C slot through which Python calls an OpOverload or its packet.
//
// Their __call__ in Python would cost more than all the rest of a direct call. Taking only the slot
// leaves that method, the classes and each object's own fields as torch made them. An object's
// attribute `_direct_route` says what its calls do:
//
//   None               torch's own call
//   a tuple of Routes  one for each overload, in the order in which torch tries them; then None
//                      if the object's __call__ does more than call its `_op`
//   True               the class's default, while a hook wants to see operators at their first call
//   anything else      is called in the object's place
#include <dlx/python/guard.h>

#include <atomic>

#include "../route/thread_stack.h"
#include "../temporaries.h"
#include "functions.h"
#include "route_object.h"

namespace torch_dlpack_ext::binding {
namespace {

PyObject* route_attribute = nullptr;
ternaryfunc call_python_method = nullptr;       // the same function for every class
std::atomic<PyObject*> newcomer_hook{nullptr};  // never freed

DLX_INLINE PyObject* try_routes(PyObject* routes, const op::Given& given, const char*& declined,
                                PyObject*& stale) {
  for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(routes); ++at) {
    PyObject* route = PyTuple_GET_ITEM(routes, at);
    if (DLX_UNLIKELY(Py_TYPE(route) != RouteObject::type)) break;
    declined = nullptr;
    // Only a packet's first overload goes boxed: torch may raise while it tries the earlier ones.
    PyObject* result =
        at == 0 ? try_any_route(route, given, declined) : try_route(route, given, declined);
    if (declined == op::Decision::kStale) stale = route;
    if (declined != op::Decision::kUnbound) return result;
  }
  declined = op::Decision::kUnbound;
  return nullptr;
}

DLX_NOINLINE PyObject* try_routes_by_name(PyObject* routes, op::Given given, PyObject* keywords,
                                          const char*& declined, PyObject*& stale) {
  // The dict may be the caller's own, which a kernel could change.
  op::Temporaries<op::kMostParameters> names;
  op::Temporaries<op::kMostParameters> values;
  PyObject* name = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t at = 0; PyDict_Next(keywords, &at, &name, &value) != 0; ++given.named_count) {
    if (given.named_count == op::kMostParameters) {
      declined = op::Decision::kUnbound;
      return nullptr;
    }
    names.keep(py::Ref::share(name));
    values.keep(py::Ref::share(value));
  }
  given.names = names.data();
  given.named = values.data();
  return try_routes(routes, given, declined, stale);
}

// Whether the hook has looked at the object.
DLX_COLD bool show_to_hook(PyObject* self) {
  PyObject* hook = newcomer_hook.load();
  if (hook == nullptr || op::is_frame_evaluation_hooked()) return false;
  py::checked(PyObject_CallOneArg(hook, self));
  return true;
}

// Leaving out the frame of torch's __call__ makes up for the time that deciding took. That frame
// matters to Dynamo, to a redispatch, and to Python's recursion limit.
PyObject* call_after_declining(PyObject* self, PyObject* routes, PyObject* args,
                               PyObject* keywords) {
  const op::NestedCall nested;
  if (nested.is_deep() && op::is_stack_nearly_full()) {
    PyErr_SetString(PyExc_RecursionError,
                    "operators have called each other until this thread's stack is nearly full; "
                    "look for a kernel that calls its own operator");
    return nullptr;
  }
  if (nested.is_deep() || PyTuple_GET_ITEM(routes, PyTuple_GET_SIZE(routes) - 1) == Py_None ||
      compat::skips_torch_function(0)) {
    return call_python_method(self, args, keywords);
  }
  return py::guard([&] {
    if (op::is_frame_evaluation_hooked())
      return py::Ref::steal(call_python_method(self, args, keywords));
    static PyObject* const name = py::intern("_op");
    return py::Ref::steal(
        PyObject_Call(py::checked(PyObject_GetAttr(self, name)).get(), args, keywords));
  });
}

PyObject* call_slot(PyObject* self, PyObject* args, PyObject* keywords) {
  // A call starts again at most twice: once the hook has seen a new operator, and once a stale
  // route has been renewed.
  for (int attempts = 0; attempts < 3; ++attempts) {
    const py::Ref routes = py::Ref::steal(PyObject_GenericGetAttr(self, route_attribute));
    if (DLX_UNLIKELY(!routes)) PyErr_Clear();
    if (!routes || routes.get() == Py_None) break;
    const char* declined = op::Decision::kUnbound;
    PyObject* stale = nullptr;
    if (PyTuple_CheckExact(routes.get())) {
      const op::Given given{&PyTuple_GET_ITEM(args, 0),
                            static_cast<size_t>(PyTuple_GET_SIZE(args))};
      PyObject* result = keywords == nullptr
                             ? try_routes(routes.get(), given, declined, stale)
                             : try_routes_by_name(routes.get(), given, keywords, declined, stale);
      if (declined == nullptr) return result;
      if (declined != op::Decision::kUnbound && stale == nullptr) {
        return call_after_declining(self, routes.get(), args, keywords);
      }
    } else if (routes.get() != Py_True) {
      return PyObject_Call(routes.get(), args, keywords);
    }
    try {
      if (stale != nullptr) {
        py::checked(PyObject_CallNoArgs(RouteObject::of(stale).renew));
      } else if (attempts > 0 || !show_to_hook(self)) {
        // Where no overload fits, the hook has looked once for one that the packet has gained.
        break;
      }
    } catch (...) {
      py::raise_in_python();
      return nullptr;
    }
  }
  return call_python_method(self, args, keywords);
}

getattrofunc look_up_in_python = nullptr;  // the same function for every class with a __getattr__

// That function makes a bound __getattribute__ for each lookup on a module such as `torch.ops`.
PyObject* look_up(PyObject* self, PyObject* name) {
  if (PyObject* found = PyObject_GenericGetAttr(self, name)) return found;
  if (PyErr_ExceptionMatches(PyExc_AttributeError) == 0) return nullptr;
  PyErr_Clear();
  return look_up_in_python(self, name);
}

}  // namespace

// Python takes the slot back by itself when someone assigns to the class's __call__.
PyObject* take_calls(PyObject* /*self*/, PyObject* args) {
  PyTypeObject* type = nullptr;
  int is_wanted = 0;
  if (PyArg_ParseTuple(args, "O!p", &PyType_Type, &type, &is_wanted) == 0) return nullptr;
  return py::guard([&] {
    if (is_wanted != 0 && call_python_method == nullptr) {
      route_attribute = py::intern("_direct_route");
      call_python_method = type->tp_call;
    }
    if (type->tp_call == call_python_method || type->tp_call == call_slot) {
      type->tp_call = is_wanted != 0 ? call_slot : call_python_method;
    }
    return py::Ref::share(Py_None);
  });
}

// Here too, an assignment to __getattr__ or __getattribute__ takes the slot back.
PyObject* take_lookups(PyObject* /*self*/, PyObject* args) {
  PyTypeObject* type = nullptr;
  int is_wanted = 0;
  if (PyArg_ParseTuple(args, "O!p", &PyType_Type, &type, &is_wanted) == 0) return nullptr;
  if (look_up_in_python == nullptr) look_up_in_python = type->tp_getattro;
  if (type->tp_getattro == look_up_in_python || type->tp_getattro == look_up) {
    type->tp_getattro = is_wanted != 0 ? look_up : look_up_in_python;
  }
  Py_RETURN_NONE;
}

PyObject* takes_calls(PyObject* /*self*/, PyObject* type) {
  const bool is_ours =
      PyType_Check(type) && reinterpret_cast<PyTypeObject*>(type)->tp_call == call_slot;
  return PyBool_FromLong(is_ours ? 1 : 0);
}

PyObject* set_newcomer_hook(PyObject* /*self*/, PyObject* hook) {
  newcomer_hook = hook == Py_None ? nullptr : Py_NewRef(hook);
  Py_RETURN_NONE;
}

}  // namespace torch_dlpack_ext::binding
