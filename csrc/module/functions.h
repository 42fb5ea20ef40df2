// The extension module's own functions. _native.pyi gives their Python signatures.
#pragma once

#include <Python.h>

namespace torch_dlpack_ext::binding {

// These two are missing from a library that was built without the operators.
PyObject* operators(PyObject* self, PyObject* torch_names);
void test_operator_values(PyObject* tensor);  // a part of self_test()

PyObject* self_test(PyObject* self, PyObject* unused);

}  // namespace torch_dlpack_ext::binding
