// The conversions, as functions of the extension module. _native.pyi gives their Python signatures.
#pragma once

#include <Python.h>

namespace torch_dlpack_ext::binding {

PyObject* from_dlpack(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* keywords);
PyObject* to_dlpack(PyObject* self, PyObject* const* args, Py_ssize_t count, PyObject* keywords);

PyObject* dlpack_method(PyObject* self, PyObject* args);
PyObject* dlpack_device_method(PyObject* self, PyObject* original);
PyObject* legacy_to_dlpack_function(PyObject* self, PyObject* original);

}  // namespace torch_dlpack_ext::binding
