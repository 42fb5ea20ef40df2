// Arguments and results as the dispatcher would hand them on.
//
// The usual forms are recognised here. For any other, torch's own conversion has the word.
#pragma once

#include "dispatcher_internals.h"

#include <ATen/core/ivalue.h>
#include <ATen/core/jit_type.h>

#include <algorithm>
#include <cstdint>

#include "../table/torch/describe.h"
#include "../table/tvm_ffi/ffi_call.h"
#include "torch_names.h"

namespace torch_dlpack_ext::op {

struct ValueType {
  enum class Kind : uint8_t {
    kTensor,
    kInt,
    kFloat,
    kBool,
    kScalar,
    kString,
    kExact,
    kOpaque,
    kOther
  };

  ValueType(const c10::TypePtr& type, const Reader& reader);

  Kind kind = Kind::kOther;  // of the value, or of a list's items
  bool is_optional = false;
  bool is_list = false;
  bool has_optional_items = false;
  PyObject* exact = nullptr;  // the Python class, for kExact
  c10::TypePtr whole;
  c10::TypePtr item;
  c10::TypePtr boxed_item;  // what torch's conversion declares as the items' type of a list
};

// Throws where the value does not fit the type.
c10::IValue box(PyObject* value, const c10::TypePtr& type);
dlx::python::Ref unbox(c10::IValue value);

// For a value that is not a tensor. Empty unless it is a number or a string that fits the type.
dlx::python::Ref convert_unusual(const ValueType& type, PyObject* value);

// Looks on the object at each call, as torch does: it or its class may gain an override later.
DLX_NOINLINE bool overrides_functions(PyObject* tensor);

// Whether the dispatcher would pass an object of any type on without calling its code.
bool is_inert(PyObject* object);

// False unless the value is an int, of no subclass, that fits 64 bits.
DLX_INLINE bool read_int(PyObject* value, int64_t& number) {
  int overflow = 1;
  if (PyLong_CheckExact(value)) number = PyLong_AsLongLongAndOverflow(value, &overflow);
  return overflow == 0;
}

// An int argument's value.
DLX_INLINE int64_t as_int64(PyObject* value) {
  const int64_t number = PyLong_AsLongLong(value);
  if (DLX_UNLIKELY(number == -1 && PyErr_Occurred() != nullptr)) throw dlx::python::PythonError();
  return number;
}

template <class OnTensor>
DLX_INLINE dlx::python::Ref normalize_item(const ValueType& type, PyObject* value,
                                           const OnTensor& on_tensor) {
  using dlx::python::Ref;
  using Kind = ValueType::Kind;
  int64_t number = 0;
  bool usual = false;
  switch (type.kind) {
    case Kind::kTensor:
      return is_tensor(value) && on_tensor(value) ? Ref::share(value) : Ref();
    case Kind::kOpaque:
      return is_inert(value) ? Ref::share(value) : Ref();
    case Kind::kOther:
      return {};
    case Kind::kInt:
      usual = read_int(value, number);
      break;
    case Kind::kFloat:
      if (read_int(value, number)) return dlx::python::checked(PyNumber_Float(value));
      usual = PyFloat_CheckExact(value);
      break;
    case Kind::kBool:
      usual = PyBool_Check(value);
      break;
    case Kind::kScalar:
      usual = PyFloat_CheckExact(value) || PyBool_Check(value) || read_int(value, number);
      break;
    case Kind::kString:
      usual = PyUnicode_CheckExact(value) && PyUnicode_IS_ASCII(value);
      break;
    case Kind::kExact:
      usual = has_type(value, type.exact);
      break;
  }
  return usual ? Ref::share(value) : convert_unusual(type, value);
}

// `value` as the dispatcher would hand it on. Empty where only the dispatcher can tell, or where
// `on_tensor` declines one of its tensors.
template <class OnTensor>
dlx::python::Ref normalize(const ValueType& type, PyObject* value, const OnTensor& on_tensor) {
  using dlx::python::Ref;
  if (value == Py_None) return type.is_optional ? Ref::share(value) : Ref();
  if (!type.is_list) return normalize_item(type, value, on_tensor);
  const bool is_list = PyList_CheckExact(value);
  if (!is_list && !PyTuple_CheckExact(value) && !has_type(value, TorchNames::size_type)) {
    // Python's way through a tvm_ffi.Array takes microseconds for each item.
    const Ref items = type.kind == ValueType::Kind::kInt ? items_of_ffi_array(value) : Ref();
    const auto is_int = [](PyObject* item) { return PyLong_CheckExact(item); };
    PyObject** first = items ? PySequence_Fast_ITEMS(items.get()) : nullptr;
    return items && std::all_of(first, first + PyList_GET_SIZE(items.get()), is_int) ? items
                                                                                     : Ref();
  }
  // A copy first, since a conversion may run Python code, which may change the caller's list.
  Ref list = dlx::python::checked(is_list ? PyList_GetSlice(value, 0, PY_SSIZE_T_MAX)
                                          : PyList_New(PyTuple_GET_SIZE(value)));
  for (Py_ssize_t at = 0; at < PyList_GET_SIZE(list.get()); ++at) {
    PyObject* item = is_list ? PyList_GET_ITEM(list.get(), at) : PyTuple_GET_ITEM(value, at);
    Ref normal = item == Py_None && type.has_optional_items ? Ref::share(item)
                                                            : normalize_item(type, item, on_tensor);
    if (!normal) return {};
    PyList_SetItem(list.get(), at, normal.release());
  }
  return list;
}

DLX_INLINE py::Ref tuple_of(PyObject* const* values, size_t count) {
  py::Ref tuple = py::checked(PyTuple_New(static_cast<Py_ssize_t>(count)));
  for (size_t at = 0; at < count; ++at) PyTuple_SET_ITEM(tuple.get(), at, Py_NewRef(values[at]));
  return tuple;
}

// Visits each tensor of a value that normalize() has returned.
template <class Visit>
DLX_INLINE void for_each_tensor(PyObject* value, const Visit& visit) {
  const bool is_list = PyList_CheckExact(value);
  PyObject* const* items = is_list ? PySequence_Fast_ITEMS(value) : &value;
  for (Py_ssize_t at = 0, count = is_list ? PyList_GET_SIZE(value) : 1; at < count; ++at) {
    if (is_tensor(items[at])) visit(unwrap(items[at]));
  }
}

DLX_INLINE bool is_lazily_shared(const at::Tensor& tensor) {
  c10::StorageImpl* storage = storage_of(*tensor.unsafeGetTensorImpl());
  return storage != nullptr && is_copy_on_write(*storage);
}

// Whether the dispatcher takes two normalised values for equal: 1 is not 1.0, but -0.0 is 0.0.
bool are_equal(PyObject* left, PyObject* right);

}  // namespace torch_dlpack_ext::op
