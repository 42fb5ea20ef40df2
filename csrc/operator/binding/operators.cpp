// The operators' part of the library, as a module that is made at the first definition.
#include "operators.h"

#include <dlx/python/guard.h>

#include "../../table/convert/native_method.h"
#include "../../table/torch/export.h"
#include "../../table/torch/import.h"
#include "../kernel/results.h"
#include "../route/boxed.h"
#include "../route/gradient.h"
#include "../route/scopes.h"
#include "functions.h"
#include "route_object.h"

namespace torch_dlpack_ext::binding {
namespace {

PyObject* recognise_kernels(PyObject* /*self*/, PyObject* args) {
  const char* name = nullptr;
  PyObject* plain = nullptr;
  PyObject* keyed = nullptr;
  if (PyArg_ParseTuple(args, "sOO", &name, &plain, &keyed) == 0) return nullptr;
  return py::guard<raise_from_operator>([&] {
    const auto handle = c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
    return py::Ref::share(op::recognise_python_kernels(handle, plain, keyed) ? Py_True : Py_False);
  });
}

PyObject* set_idle_operator(PyObject* /*self*/, PyObject* args) {
  const char* name = nullptr;
  PyObject* overload = nullptr;
  if (PyArg_ParseTuple(args, "sO", &name, &overload) == 0) return nullptr;
  return py::guard<raise_from_operator>([&] {
    op::set_idle_operator(c10::Dispatcher::singleton().findSchemaOrThrow(name, ""), overload);
    return py::Ref::share(Py_None);
  });
}

PyObject* take_deletions(PyObject* /*self*/, PyObject* /*unused*/) {
  return PyBool_FromLong(op::take_deletions() ? 1 : 0);
}

PyObject* is_in_dual_level(PyObject* /*self*/, PyObject* /*unused*/) {
  return PyBool_FromLong(op::is_in_dual_level() ? 1 : 0);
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

PyObject* call_as_new_thread(PyObject* /*self*/, PyObject* function) {
  return py::guard<raise_from_operator>([&] {
    const at::ThreadLocalStateGuard plain(op::state_of_a_new_thread());
    return py::checked(PyObject_CallNoArgs(function));
  });
}

PyObject* forward(PyObject* /*self*/, PyObject* const* args, Py_ssize_t count) {
  return py::guard<raise_from_operator>(
      [&] { return op::run_forward(count > 0 ? args[0] : Py_None); });
}

// A method that calls state[key], or `otherwise` while that is None.
PyObject* method_from_dict(PyObject* /*self*/, PyObject* args) {
  PyObject* state = nullptr;
  PyObject* key = nullptr;
  PyObject* otherwise = nullptr;
  if (PyArg_ParseTuple(args, "O!UO", &PyDict_Type, &state, &key, &otherwise) == 0) return nullptr;
  const vectorcallfunc call = [](PyObject* callable, PyObject* const* given, size_t count,
                                 PyObject* keywords) {
    const auto& method = *reinterpret_cast<NativeMethod*>(callable);
    PyObject* found =
        PyDict_GetItem(PyTuple_GET_ITEM(method.state, 0), PyTuple_GET_ITEM(method.state, 1));
    const auto chosen =
        py::Ref::share(found == nullptr || found == Py_None ? method.original : found);
    return PyObject_Vectorcall(chosen.get(), given, count, keywords);
  };
  return py::guard([&] {
    return NativeMethod::create(NativeMethod::Kind::kMethod, call, otherwise, py::Ref::share(args));
  });
}

PyObject* recorded_kernel(PyObject* /*self*/, PyObject* /*unused*/) {
  return py::guard<raise_from_operator>(op::run_recorded_kernel);
}

PyObject* shares_memory(PyObject* /*self*/, PyObject* args) {
  PyObject* results = nullptr;
  PyObject* arguments = nullptr;
  if (PyArg_ParseTuple(args, "OO", &results, &arguments) == 0) return nullptr;
  return py::guard<raise_from_operator>([&] {
    const bool shares = op::has_alias(results, arguments, op::Aliases::kNoCommonMemory);
    return py::Ref::share(shares ? Py_True : Py_False);
  });
}

// For an input that a bare tvm-ffi call would copy: a plain tensor on the same memory.
PyObject* alias_for_reading(PyObject* /*self*/, PyObject* value) {
  return py::guard([&] {
    if (!is_tensor(value) || !op::is_lazily_shared(unwrap(value))) return py::Ref::share(value);
    dlx::Tensor exported = export_tensor(value, Access::kRead);
    py::Ref shared = to_python(alias(exported.valid_view(), /*is_read_only=*/false));
    adopt(shared.get(), std::move(exported));
    return shared;
  });
}

PyMethodDef operator_methods[] = {
    {"recognise_kernels", recognise_kernels, METH_VARARGS, nullptr},
    {"set_idle_operator", set_idle_operator, METH_VARARGS, nullptr},
    {"take_deletions", take_deletions, METH_NOARGS, nullptr},
    {"is_in_dual_level", is_in_dual_level, METH_NOARGS, nullptr},
    {"take_calls", take_calls, METH_VARARGS, nullptr},
    {"take_lookups", take_lookups, METH_VARARGS, nullptr},
    {"takes_calls", takes_calls, METH_O, nullptr},
    {"set_newcomer_hook", set_newcomer_hook, METH_O, nullptr},
    {"unless_frames_are_hooked", unless_frames_are_hooked, METH_VARARGS, nullptr},
    {"call_as_new_thread", call_as_new_thread, METH_O, nullptr},
    {"forward", py::as_method(forward), METH_FASTCALL, nullptr},
    {"method_from_dict", method_from_dict, METH_VARARGS, nullptr},
    {"recorded_kernel", recorded_kernel, METH_NOARGS, nullptr},
    {"shares_memory", shares_memory, METH_VARARGS, nullptr},
    {"alias_for_reading", alias_for_reading, METH_O, nullptr},
    {}};

}  // namespace

void test_operator_values(PyObject* tensor) {
  const Py_ssize_t references = Py_REFCNT(tensor);
  const bool is_same = op::unbox(op::box(tensor, c10::TensorType::get())).get() == tensor;
  if (!is_same || Py_REFCNT(tensor) != references) {
    dlx::fail(dlx::ErrorKind::kRuntime, "self-test: torch disagrees about pybind11's classes");
  }
}

PyObject* operators(PyObject* /*self*/, PyObject* torch_names) {
  return py::guard<raise_from_operator>([&] {
    op::TorchNames::read(torch_names);
    py::Ref module = py::checked(PyModule_New("_torch_dlpack_ext._native.operators"));
    const auto add = [&](const char* name, const py::Ref& value) {
      if (PyModule_AddObjectRef(module.get(), name, value.get()) != 0) throw py::PythonError();
    };
    if (PyModule_AddFunctions(module.get(), operator_methods) != 0) throw py::PythonError();
    add("Route", make_route_type());
    add("Operator", make_operator_type());
    return module;
  });
}

}  // namespace torch_dlpack_ext::binding
