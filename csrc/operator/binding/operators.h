// All that the rest of the library knows of the operators.
#pragma once

#include <Python.h>

namespace torch_dlpack_ext::binding {

// Makes the module that native_types.pyi calls Operators.
PyObject* operators(PyObject* self, PyObject* torch_names);

// Throws where we and torch disagree about a value's form. A part of the library's self-test.
void test_operator_values(PyObject* tensor);

}  // namespace torch_dlpack_ext::binding
