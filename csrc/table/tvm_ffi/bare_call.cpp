// The C slot through which Python calls a tvm_ffi.Function.
#include "bare_call.h"

#include <dlx/python/guard.h>

#include <atomic>
#include <cstring>

#include "ffi_call.h"

namespace torch_dlpack_ext::binding {
namespace {

PyObject* gil_name = nullptr;
PyObject* gil_property = nullptr;               // which a subclass may override
std::atomic<PyObject*> call_observer{nullptr};  // never freed
char declined_mark;
PyObject* const kDeclined = reinterpret_cast<PyObject*>(&declined_mark);

// Not inlined, so that its stack is free again before tvm-ffi's own call begins.
DLX_NOINLINE PyObject* pack_and_run(PyObject* self, PyObject* args, bool& has_run) {
  FfiCall call;
  const auto writable = [](size_t /*at*/) { return Access::kWrite; };
  if (!call.pack(&PyTuple_GET_ITEM(args, 0), PyTuple_GET_SIZE(args), writable)) return kDeclined;
  has_run = true;
  const FfiWrapper& function = FfiWrapper::of(self);
  auto* handle = reinterpret_cast<ffi::Function*>(function.handle);
  return to_python(call.run(handle, function.releases_gil != 0)).release();
}

// Returns kDeclined where nothing has run. All classes are judged first, so that costs little.
DLX_INLINE PyObject* try_call(PyObject* self, PyObject* args) noexcept {
  bool has_run = false;
  try {
    if (DLX_UNLIKELY(FfiWrapper::of(self).handle == nullptr) ||
        (Py_TYPE(self) != TvmFfi::function_type &&
         _PyType_Lookup(Py_TYPE(self), gil_name) != gil_property)) {
      return kDeclined;
    }
    for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(args); ++at) {
      if (DLX_UNLIKELY(!FfiCall::is_known(PyTuple_GET_ITEM(args, at)))) return kDeclined;
    }
    return pack_and_run(self, args, has_run);
  } catch (...) {
    py::raise_in_python();
    // tvm-ffi's own call gives a refusal its words and its traceback. An interrupt comes only once.
    if (has_run || PyErr_ExceptionMatches(PyExc_Exception) == 0) return nullptr;
    PyErr_Clear();
    return kDeclined;
  }
}

// Nothing here has a destructor, since Python may end a daemon thread inside tvm-ffi's own call.
PyObject* call_function(PyObject* self, PyObject* args, PyObject* keywords) {
  if (DLX_UNLIKELY(keywords != nullptr && PyDict_GET_SIZE(keywords) != 0)) {
    return TvmFfi::own_call(self, args, keywords);
  }
  if (PyObject* observer = call_observer.load(std::memory_order_relaxed);
      DLX_UNLIKELY(observer != nullptr)) {
    return PyObject_CallFunctionObjArgs(observer, self, args, nullptr);
  }
  PyObject* result = try_call(self, args);
  return DLX_UNLIKELY(result == kDeclined) ? TvmFfi::own_call(self, args, nullptr) : result;
}

}  // namespace

PyObject* know_tvm_ffi(PyObject* /*self*/, PyObject* args) {
  PyObject* library = nullptr;
  PyObject* judge = nullptr;
  if (PyArg_ParseTuple(args, "SO!OOO", &library, &PyType_Type, &TvmFfi::function_type,
                       &TvmFfi::relay, &TvmFfi::pack, &judge) == 0) {
    return nullptr;
  }
  return py::guard([&] {
    if (PyBytes_GET_SIZE(library) != sizeof(TvmFfi::library)) {
      dlx::fail(dlx::ErrorKind::kValue, "the list of tvm-ffi's functions does not fit the library");
    }
    Py_INCREF(args);
    std::memcpy(&TvmFfi::library, PyBytes_AS_STRING(library), sizeof(TvmFfi::library));
    gil_name = py::intern("release_gil");
    gil_property = _PyType_Lookup(TvmFfi::function_type, gil_name);
    // A program may import our Python half a second time.
    if (TvmFfi::function_type->tp_call != call_function)
      TvmFfi::own_call = TvmFfi::function_type->tp_call;
    TvmFfi::judge = judge;
    return py::Ref::share(Py_None);
  });
}

PyObject* take_tvm_ffi_calls(PyObject* /*self*/, PyObject* args) {
  PyTypeObject* type = nullptr;
  int is_wanted = 0;
  if (PyArg_ParseTuple(args, "O!p", &PyType_Type, &type, &is_wanted) == 0) return nullptr;
  const ternaryfunc from = is_wanted != 0 ? TvmFfi::own_call : call_function;
  const ternaryfunc to = is_wanted != 0 ? call_function : TvmFfi::own_call;
  if (type->tp_call == from) type->tp_call = to;
  // `Function.__call__(self, ...)` goes through this, and a later subclass copies its slot from it.
  PyObject* method = PyDict_GetItemString(type->tp_dict, "__call__");
  if (method != nullptr && Py_IS_TYPE(method, &PyWrapperDescr_Type)) {
    void*& wrapped = reinterpret_cast<PyWrapperDescrObject*>(method)->d_wrapped;
    if (wrapped == reinterpret_cast<void*>(from)) wrapped = reinterpret_cast<void*>(to);
  }
  Py_RETURN_NONE;
}

PyObject* try_tvm_ffi_call(PyObject* /*self*/, PyObject* args) {
  PyObject* function = nullptr;
  PyObject* arguments = nullptr;
  PyObject* on_declining = nullptr;
  if (PyArg_ParseTuple(args, "OO!O!", &on_declining, TvmFfi::function_type, &function,
                       &PyTuple_Type, &arguments) == 0) {
    return nullptr;
  }
  PyObject* result = try_call(function, arguments);
  if (result != kDeclined) return result;
  if (!py::Ref::steal(PyObject_CallNoArgs(on_declining))) return nullptr;
  return TvmFfi::own_call(function, arguments, nullptr);
}

PyObject* observe_tvm_ffi_calls(PyObject* /*self*/, PyObject* observer) {
  call_observer = observer == Py_None ? nullptr : Py_NewRef(observer);
  Py_RETURN_NONE;
}

}  // namespace torch_dlpack_ext::binding
