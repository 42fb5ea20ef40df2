// Reading the descriptions that the Python half hands over.
#pragma once

#include <dlx/python/object.h>

#include <cstddef>

namespace torch_dlpack_ext::op {

inline dlx::python::Ref attribute(PyObject* object, const char* name) {
  return dlx::python::checked(PyObject_GetAttrString(object, name));
}

// Empty for None.
inline dlx::python::Ref given_attribute(PyObject* object, const char* name) {
  const dlx::python::Ref value = attribute(object, name);
  return value.get() == Py_None ? dlx::python::Ref() : value;
}

inline bool flag_attribute(PyObject* object, const char* name) {
  return attribute(object, name).get() == Py_True;
}

inline size_t number_attribute(PyObject* object, const char* name) {
  const size_t number = PyLong_AsSize_t(attribute(object, name).get());
  if (PyErr_Occurred() != nullptr) throw dlx::python::PythonError();
  return number;
}

template <class Visit>
void for_each_item(PyObject* object, const char* name, const Visit& visit) {
  const auto items = dlx::python::checked(PySequence_Tuple(attribute(object, name).get()));
  for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(items.get()); ++at) {
    visit(PyTuple_GET_ITEM(items.get(), at));
  }
}

}  // namespace torch_dlpack_ext::op
