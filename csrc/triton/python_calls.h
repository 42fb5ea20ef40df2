// Python's calls and attributes, as the rest of this folder uses them. All of it needs the GIL.
#pragma once

#include "../operator/values.h"

#include <c10/util/SmallVector.h>

#include <exception>

#include "../table/convert/native_method.h"
#include "../table/torch/thread_end.h"

// An interned string, made once for each place where it stands.
#define NAME(text)                                            \
  ([] {                                                       \
    static PyObject* const kName = dlx::python::intern(text); \
    return kName;                                             \
  }())

namespace torch_dlpack_ext::triton {

namespace py = dlx::python;
using Objects = c10::SmallVector<PyObject*, 64>;

// Triton's launcher releases the GIL, and Python may then end a daemon thread.
template <class Body>
py::Ref calling(const Body& body) {
  PyObject* result = nullptr;
  if (const std::exception_ptr error = error_of([&] { result = body(); })) {
    std::rethrow_exception(error);
  }
  return py::checked(result);
}

inline py::Ref call(PyObject* function, c10::ArrayRef<PyObject*> args) {
  return calling([&] { return PyObject_Vectorcall(function, args.data(), args.size(), nullptr); });
}

DLX_INLINE py::Ref attribute(PyObject* owner, PyObject* name) {
  return py::checked(Py_TYPE(owner)->tp_getattro(owner, name));
}

inline bool is_true(const py::Ref& value) {
  if (PyList_CheckExact(value.get())) return PyList_GET_SIZE(value.get()) != 0;
  return PyObject_IsTrue(value.get()) != 0;
}

inline bool is_plain_tensor(PyObject* value) {
  return op::has_type(value, THPVariableClass) ||
         op::has_type(value, op::TorchNames::parameter_type);
}

inline c10::ArrayRef<PyObject*> items(PyObject* tuple) {
  if (tuple == nullptr) return {};
  return {&PyTuple_GET_ITEM(tuple, 0), static_cast<size_t>(PyTuple_GET_SIZE(tuple))};
}

inline py::Ref tuple_of(c10::ArrayRef<PyObject*> values) {
  return op::tuple_of(values.data(), values.size());
}

// Borrowed, or NULL.
inline PyObject* find(PyObject* dict, PyObject* key) {
  PyObject* value = PyDict_GetItemWithError(dict, key);
  if (value == nullptr && PyErr_Occurred() != nullptr) throw py::PythonError();
  return value;
}

// The same as attribute(), but quicker for one that lies in the object's own dict.
DLX_INLINE py::Ref field(PyObject* owner, PyObject* name) {
  PyObject** dict = _PyObject_GetDictPtr(owner);
  PyObject* value = dict != nullptr && *dict != nullptr ? find(*dict, name) : nullptr;
  return value != nullptr ? py::Ref::share(value) : attribute(owner, name);
}

// A keyword that was read from JSON is not interned.
inline bool is_same_name(PyObject* left, PyObject* right) {
  if (left == right || (PyUnicode_CHECK_INTERNED(left) && PyUnicode_CHECK_INTERNED(right))) {
    return left == right;
  }
  return PyUnicode_Compare(left, right) == 0;
}

// A call of `owner.run`. Its caller keeps the objects alive.
struct RunCall {
  RunCall(PyObject* owner, PyObject* const* args, size_t count, PyObject* keywords)
      : values{owner}, names(items(keywords).begin(), items(keywords).end()) {
    values.append(args, args + count + names.size());
  }

  // False where the call has that keyword already.
  bool add(PyObject* name, PyObject* value) {
    for (PyObject* given : names) {
      if (is_same_name(given, name)) return false;
    }
    names.push_back(name);
    values.push_back(value);
    return true;
  }

  // With `method`, it calls that in place of the owner's own.
  py::Ref run(PyObject* method = nullptr) const {
    const py::Ref keywords = tuple_of(names);
    const size_t count = values.size() - names.size();
    return calling([&] {
      const auto invoke = method != nullptr ? PyObject_Vectorcall : PyObject_VectorcallMethod;
      return invoke(method != nullptr ? method : NAME("run"), values.data(), count, keywords.get());
    });
  }

  Objects values;
  Objects names;
};

// Set once by triton_module(), in the order of _triton/known.py, and never freed.
struct Triton {
  PyObject *base, *function, *config, *hook_chain, *constant, *dtype, *descriptor;
  PyObject *all_kwargs, *describe_type, *describe_kernel, *make_plan;
};
inline Triton known;

}  // namespace torch_dlpack_ext::triton
