// The parts of the operators' module. native_types.pyi gives their Python signatures.
#pragma once

#include <dlx/python/object.h>

namespace torch_dlpack_ext::binding {

dlx::python::Ref make_route_type();
dlx::python::Ref make_operator_type();

PyObject* take_calls(PyObject* self, PyObject* args);
PyObject* take_lookups(PyObject* self, PyObject* args);
PyObject* takes_calls(PyObject* self, PyObject* type);
PyObject* set_newcomer_hook(PyObject* self, PyObject* hook);

}  // namespace torch_dlpack_ext::binding
