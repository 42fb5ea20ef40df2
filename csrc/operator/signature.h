// An operator's schema, as far as the direct route understands it.
#pragma once

#include "../torch/compat.h"

#include <cstddef>
#include <cstdint>
#include <vector>

#include <dlx/python/object.h>

namespace torch_dlpack_ext::op {

// An operator with more takes the registered route.
inline constexpr size_t kMostArguments = 128;

struct ValueType {
  enum class Kind : uint8_t { kTensor, kInt, kFloat, kScalar, kString, kExact };
  Kind kind;
  bool optional;
  bool is_list;
  bool optional_items;
  dlx::python::Ref exact;  // the Python class, for kExact
};

struct Parameter {
  dlx::python::Ref name;
  ValueType type;
  dlx::python::Ref default_value;  // empty where there is none
  bool is_plain_tensor;
};

// An argument of the kernel that the operator allocates.
struct Output {
  size_t position;        // among the kernel's arguments
  size_t like;            // a parameter, unless `make` is given
  dlx::python::Ref make;  // takes the operator's arguments
};

struct Signature {
  // From _operator/schema.py's Signature.
  explicit Signature(PyObject* description);

  // The arguments in the order of the parameters: `args` itself, or `room` filled with borrowed
  // references. NULL where they do not fit.
  DLX_INLINE PyObject* const* bind(PyObject* const* args, size_t count, PyObject* names,
                                   PyObject** room) const {
    if (count == positional && names == nullptr && !keywords) return args;
    return bind_by_name(args, count, names, room) ? room : nullptr;
  }

  std::vector<Parameter> parameters;
  size_t positional = 0;
  dlx::python::Ref keywords;  // the names of the other parameters; empty for none
  std::vector<size_t> mutated;
  std::vector<ValueType> results;

  std::vector<Output> outputs;  // in the order in which they are returned
  size_t kernel_positional = 0;
  dlx::python::Ref kernel_keywords;

 private:
  DLX_NOINLINE bool bind_by_name(PyObject* const* args, size_t given, PyObject* names,
                                 PyObject** values) const;
};

// `value` as the dispatcher would hand it on, in a new reference. Empty where the value is not in
// one of the usual forms, or `on_tensor` declines one of its tensors.
template <class OnTensor>
dlx::python::Ref normalize(const ValueType& type, PyObject* value, const OnTensor& on_tensor) {
  using dlx::python::Ref;
  const auto is_int64 = [](PyObject* item) {
    int overflow = 1;
    if (PyLong_CheckExact(item)) PyLong_AsLongLongAndOverflow(item, &overflow);
    return overflow == 0;
  };
  const auto one = [&](PyObject* item) -> Ref {
    bool usual = false;
    switch (type.kind) {
      case ValueType::Kind::kTensor:
        usual = on_tensor(item);
        break;
      case ValueType::Kind::kInt:
        usual = is_int64(item);
        break;
      case ValueType::Kind::kFloat:
        if (is_int64(item)) return dlx::python::checked(PyNumber_Float(item));
        usual = PyFloat_CheckExact(item);
        break;
      case ValueType::Kind::kScalar:
        usual = PyFloat_CheckExact(item) || PyBool_Check(item) || is_int64(item);
        break;
      case ValueType::Kind::kString:
        usual = PyUnicode_CheckExact(item) && PyUnicode_MAX_CHAR_VALUE(item) <= 0xFF;
        break;
      case ValueType::Kind::kExact:
        usual = reinterpret_cast<PyObject*>(Py_TYPE(item)) == type.exact.get();
        break;
    }
    return usual ? Ref::share(item) : Ref();
  };
  if (value == Py_None) return type.optional ? Ref::share(value) : Ref();
  if (!type.is_list) return one(value);
  if (!PyList_CheckExact(value) && !PyTuple_CheckExact(value)) return {};
  Ref list = dlx::python::checked(PySequence_List(value));
  for (Py_ssize_t at = 0; at < PyList_GET_SIZE(list.get()); ++at) {
    PyObject* item = PyList_GET_ITEM(list.get(), at);
    if (item == Py_None && type.optional_items) continue;
    Ref normal = one(item);
    if (!normal) return {};
    PyList_SetItem(list.get(), at, normal.release());
  }
  return list;
}

}  // namespace torch_dlpack_ext::op
