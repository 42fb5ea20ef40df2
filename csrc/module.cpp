// The extension module. _native.pyi gives the Python signatures of its functions.
#include <dlx/python/guard.h>

#include "operator/binding/operators.h"
#include "table/convert/conversions.h"
#include "table/convert/native_method.h"
#include "table/self_test.h"
#include "table/torch/current_stream.h"
#include "table/torch/torch_table.h"
#include "table/torch/tvm_ffi_watch.h"
#include "table/tvm_ffi/bare_call.h"
#include "table/tvm_ffi/ffi_call.h"
#include "triton/triton_module.h"

// The build defines it; the loader looks for it in the file before loading.
#ifndef TORCH_DLPACK_EXT_KEY
#define TORCH_DLPACK_EXT_KEY ""
#endif

namespace torch_dlpack_ext::binding {
namespace {

using dlx::python::as_method;

constexpr const char* kFromDLPackDoc =
    "from_dlpack(ext_tensor, *, device=None, copy=None, require_contiguous=False, "
    "require_alignment=0)\n--\n\n"
    "Return a torch.Tensor on the memory of any DLPack producer or capsule.\n\n"
    "It is a copy where copy is True, or where copy is None and the device, a negative\n"
    "stride or misaligned data needs one. An unmet requirement raises BufferError.";

constexpr const char* kToDLPackDoc =
    "to_dlpack(tensor, /, *, versioned=True, read_only=False)\n--\n\n"
    "Return a DLPack capsule on the tensor's memory, without ordering streams.";

PyObject* has_gpu_stream(PyObject* /*self*/, PyObject* /*unused*/) {
  return PyBool_FromLong(resolves_gpu_stream() ? 1 : 0);
}

PyObject* watch_for_tvm_ffi(PyObject* /*self*/, PyObject* notify) {
  TvmFfiWatch::start(notify);
  Py_RETURN_NONE;
}

PyObject* self_test(PyObject* /*self*/, PyObject* /*unused*/) {
  return dlx::python::guard([] {
    dlx::python::Ref tensor = test_table();
#ifndef TORCH_DLPACK_EXT_WITHOUT_OPERATORS
    test_operator_values(tensor.get());
#endif
    return tensor;
  });
}

PyMethodDef module_methods[] = {
    {"from_dlpack", as_method(from_dlpack), METH_FASTCALL | METH_KEYWORDS, kFromDLPackDoc},
    {"to_dlpack", as_method(to_dlpack), METH_FASTCALL | METH_KEYWORDS, kToDLPackDoc},
    {"dlpack_method", dlpack_method, METH_VARARGS, nullptr},
    {"dlpack_device_method", dlpack_device_method, METH_O, nullptr},
    {"legacy_to_dlpack_function", legacy_to_dlpack_function, METH_O, nullptr},
    {"watch_for_tvm_ffi", watch_for_tvm_ffi, METH_O, nullptr},
    {"know_tvm_ffi", know_tvm_ffi, METH_VARARGS, nullptr},
    {"take_tvm_ffi_calls", take_tvm_ffi_calls, METH_VARARGS, nullptr},
    {"try_tvm_ffi_call", try_tvm_ffi_call, METH_VARARGS, nullptr},
    {"observe_tvm_ffi_calls", observe_tvm_ffi_calls, METH_O, nullptr},
#ifndef TORCH_DLPACK_EXT_WITHOUT_OPERATORS
    {"operators", operators, METH_O, nullptr},
    {"triton", triton_module, METH_VARARGS, nullptr},
#endif
    {"self_test", self_test, METH_NOARGS, nullptr},
    {"resolves_gpu_stream", has_gpu_stream, METH_NOARGS, nullptr},
    {}};

// Dynamo warns about a built-in function that it does not know, and passes over any other callable.
template <PyObject* (*kFunction)(PyObject*, PyObject* const*, Py_ssize_t, PyObject*)>
void hide_from_dynamo(PyObject* module, const char* name) {
  const vectorcallfunc call = [](PyObject*, PyObject* const* args, size_t count, PyObject* names) {
    return kFunction(nullptr, args, PyVectorcall_NARGS(count), names);
  };
  const auto builtin = dlx::python::checked(PyObject_GetAttrString(module, name));
  const auto function =
      NativeMethod::create(NativeMethod::Kind::kFunction, call, builtin.get(), {});
  const auto tools = dlx::python::checked(PyImport_ImportModule("functools"));
  dlx::python::checked(
      PyObject_CallMethod(tools.get(), "update_wrapper", "OO", function.get(), builtin.get()));
  if (PyObject_SetAttrString(module, name, function.get()) != 0) throw dlx::python::PythonError();
}

int fill_module(PyObject* module) {
  try {
    initialize();
    hide_from_dynamo<from_dlpack>(module, "from_dlpack");
    hide_from_dynamo<to_dlpack>(module, "to_dlpack");
    void* address = const_cast<DLPackExchangeAPI*>(table().raw());
    const auto number = dlx::python::checked(PyLong_FromVoidPtr(address));
    const auto capsule = table_capsule();
    const auto relay =
        dlx::python::checked(PyLong_FromVoidPtr(reinterpret_cast<void*>(relay_outcome)));
    const bool added = PyModule_AddObjectRef(module, "tvm_ffi_relay", relay.get()) == 0 &&
                       PyModule_AddObjectRef(module, "table_address", number.get()) == 0 &&
                       PyModule_AddObjectRef(module, "table", capsule.get()) == 0 &&
                       PyModule_AddStringConstant(module, "key", TORCH_DLPACK_EXT_KEY) == 0;
    return added ? 0 : -1;
  } catch (...) {
    dlx::python::raise_in_python();
    return -1;
  }
}

PyModuleDef_Slot module_slots[] = {{Py_mod_exec, reinterpret_cast<void*>(fill_module)},
#ifdef Py_GIL_DISABLED
                                   {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
                                   {}};

PyModuleDef module_definition = {PyModuleDef_HEAD_INIT, "_native", nullptr, 0,      module_methods,
                                 module_slots,          nullptr,   nullptr, nullptr};

}  // namespace
}  // namespace torch_dlpack_ext::binding

// NOLINTNEXTLINE(bugprone-reserved-identifier)
PyMODINIT_FUNC PyInit__native() {
  return PyModuleDef_Init(&torch_dlpack_ext::binding::module_definition);
}
