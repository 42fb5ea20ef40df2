// The extension module's own functions. _native.pyi gives their Python signatures.
#pragma once

#include <Python.h>

namespace torch_dlpack_ext::binding {

PyObject* operators(PyObject* self, PyObject* torch_names);

PyObject* self_test(PyObject* self, PyObject* unused);

}  // namespace torch_dlpack_ext::binding
