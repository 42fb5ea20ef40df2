// Reading the keyword arguments of a vectorcall.
#pragma once

#include "object.h"

#include <cstddef>
#include <optional>

#include "../core/error.h"

DLX_BEGIN_NAMESPACE
namespace python {

// Stores each value at the index of its name. Returns the first unknown keyword, else NULL.
// `names` are interned; a NULL among them is a keyword that is not on offer.
template <size_t kCount>
DLX_INLINE PyObject* match_keywords(PyObject* const* given, PyObject* keywords,
                                    PyObject* const (&names)[kCount],
                                    PyObject* (&values)[kCount]) noexcept {
  for (Py_ssize_t at = 0; keywords != nullptr && at < detail::tuple_size(keywords); ++at) {
    PyObject* keyword = detail::tuple_item(keywords, at);
    size_t index = 0;
    while (index < kCount && names[index] != keyword) ++index;
    if (DLX_UNLIKELY(index == kCount)) {
      const auto equal = [&](PyObject* name) {
        return name != nullptr && PyUnicode_Compare(name, keyword) == 0;
      };
      for (index = 0; index < kCount && !equal(names[index]);) ++index;
      if (index == kCount) return keyword;
    }
    values[index] = given[at];
  }
  return nullptr;
}

// For a function with `positional` arguments and only keywords after them.
template <size_t kCount>
DLX_INLINE void read_keywords(const char* function, Py_ssize_t positional, PyObject* const* args,
                              Py_ssize_t count, PyObject* keywords,
                              PyObject* const (&names)[kCount], PyObject* (&values)[kCount]) {
  if (DLX_UNLIKELY(count != positional)) {
    fail(ErrorKind::kType, function, "() takes ", positional, " positional argument(s), got ",
         count, "; pass the options by keyword");
  }
  if (PyObject* unknown = match_keywords(args + count, keywords, names, values)) {
    PyErr_Format(PyExc_TypeError, "%s() got an unexpected keyword argument %R", function, unknown);
    throw PythonError();
  }
}

// False for None, and for an argument that was left out.
inline bool is_given(PyObject* value) noexcept { return value != nullptr && value != Py_None; }

// Empty for None or no value. Strings are refused, since "never" would count as true.
inline std::optional<bool> read_flag(const char* name, PyObject* value) {
  if (!is_given(value)) return std::nullopt;
  if (PyBool_Check(value)) return value == Py_True;
  if (PyNumber_Check(value) == 0) {
    fail(ErrorKind::kType, name, " must be True or False, got ", detail::type_name(value));
  }
  const int truth = PyObject_IsTrue(value);
  if (truth < 0) throw PythonError();
  return truth != 0;
}

}  // namespace python
DLX_END_NAMESPACE
