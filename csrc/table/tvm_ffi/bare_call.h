// The module's functions for bare calls of tvm-ffi. _native.pyi gives their Python signatures.
#pragma once

#include <Python.h>

namespace torch_dlpack_ext::binding {

PyObject* know_tvm_ffi(PyObject* self, PyObject* args);
PyObject* take_tvm_ffi_calls(PyObject* self, PyObject* args);
PyObject* try_tvm_ffi_call(PyObject* self, PyObject* args);
PyObject* observe_tvm_ffi_calls(PyObject* self, PyObject* observer);

}  // namespace torch_dlpack_ext::binding
