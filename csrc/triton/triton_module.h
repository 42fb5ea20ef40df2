// All that the rest of the library knows of Triton's launches.
#pragma once

#include <Python.h>

namespace torch_dlpack_ext::binding {

// Takes Triton's classes, and makes what _triton/known.py calls Launches. It needs operators().
PyObject* triton_module(PyObject* self, PyObject* args);

}  // namespace torch_dlpack_ext::binding
