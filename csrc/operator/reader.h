// Reads the descriptions that the Python half hands over. native_types.pyi has a class for each.
#pragma once

#include <dlx/python/object.h>

#include <cstddef>

namespace torch_dlpack_ext::op {

// Each object that it returns is borrowed from the list `kept`. A route owns only that list, so the
// collector sees all that the route holds.
class Reader {
 public:
  Reader(PyObject* description, PyObject* kept) : description_(description), kept_(kept) {}

  PyObject* get() const noexcept { return description_; }

  PyObject* keep(const dlx::python::Ref& value) const {
    if (PyList_Append(kept_, value.get()) != 0) throw dlx::python::PythonError();
    return value.get();
  }

  Reader on(PyObject* other) const { return {other, kept_}; }

  PyObject* object(const char* name) const { return keep(fetch(name)); }

  // NULL for None.
  PyObject* optional(const char* name) const {
    PyObject* value = object(name);
    return value == Py_None ? nullptr : value;
  }

  bool flag(const char* name) const { return fetch(name).get() == Py_True; }

  Py_ssize_t number(const char* name) const { return on(fetch(name).get()).as_number(); }

  Py_ssize_t as_number() const {
    const Py_ssize_t number = PyLong_AsSsize_t(description_);
    if (PyErr_Occurred() != nullptr) throw dlx::python::PythonError();
    return number;
  }

  const char* text(const char* name) const {
    const char* utf8 = PyUnicode_AsUTF8(object(name));
    if (utf8 == nullptr) throw dlx::python::PythonError();
    return utf8;
  }

  // A sequence as a tuple; NULL for an empty one, as a vectorcall takes its keywords.
  PyObject* tuple(const char* name) const {
    PyObject* items = keep(dlx::python::checked(PySequence_Tuple(fetch(name).get())));
    return PyTuple_GET_SIZE(items) == 0 ? nullptr : items;
  }

  template <class Visit>
  void for_each(const char* name, const Visit& visit) const {
    PyObject* items = tuple(name);
    for (Py_ssize_t at = 0; items != nullptr && at < PyTuple_GET_SIZE(items); ++at) {
      visit(on(PyTuple_GET_ITEM(items, at)));
    }
  }

 private:
  dlx::python::Ref fetch(const char* name) const {
    return dlx::python::checked(PyObject_GetAttrString(description_, name));
  }

  PyObject* description_;
  PyObject* kept_;
};

}  // namespace torch_dlpack_ext::op
