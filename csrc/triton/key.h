// The key under which we remember Triton's choice of a kernel. Two launches have the same bytes
// only where Triton's own key is the same. It holds the address of no object that can die.
#pragma once

#include "python_calls.h"

#include <cstdint>
#include <cstring>

#include "../table/torch/torch_table.h"

namespace torch_dlpack_ext::triton {

// What Triton sees of a parameter's value. As Sees in _triton/plan.py.
enum Sees : uint8_t { kValue = 1, kOne = 2, kAlignment = 4, kAnnotation = 8 };

// False for all but a plain tensor that our slot describes, on that GPU.
inline bool find_address(PyObject* value, int device, void*& address) {
  if (!is_tensor(value)) return false;
  // Guard "subclass"
  if (!is_plain_tensor(value)) return false;
  DLTensor tensor;
  if (published_table->dltensor_from_py_object_no_sync(value, &tensor) != 0) {
    PyErr_Clear();
    return false;
  }
  // Guard "memory": Triton's launcher checks no address that it gets as an int.
  if (tensor.device.device_type != kDLCUDA || tensor.device.device_id != device) return false;
  address = tensor.data;
  return true;
}

class Key {
 public:
  explicit Key(int device) : device_(device) {}

  // False for a value that we do not know.
  bool add(PyObject* value, uint8_t sees = kValue, int depth = 0) {
    const bool is_constant = (sees & kValue) != 0;
    if (PyLong_CheckExact(value)) return add_int(value, sees);
    if (value == Py_None) return put('n');
    if (PyBool_Check(value)) {
      // Guard "constant bool"
      if (is_constant) put(value == Py_True ? 'T' : 'F');
      return put('b');
    }
    if (PyFloat_CheckExact(value)) {
      // Guard "constant float"
      if (is_constant) put('F', PyFloat_AS_DOUBLE(value));
      return put('f');
    }
    if (is_tensor(value)) return !is_constant && add_tensor(value, sees);
    if (PyUnicode_CheckExact(value)) {
      Py_ssize_t size = 0;
      const char* text = PyUnicode_AsUTF8AndSize(value, &size);
      if (text == nullptr) throw py::PythonError();
      put('s', size);
      // Guard "constant text"
      bytes_.append(text, text + size);
      return true;
    }
    if (PyTuple_Check(value)) return depth < kMostNested && add_tuple(value, is_constant, depth);
    return add_object(value, depth);
  }

  py::Ref finish() const {
    const auto size = static_cast<Py_ssize_t>(bytes_.size());
    return py::checked(PyBytes_FromStringAndSize(bytes_.data(), size));
  }

 private:
  static constexpr int kMostNested = 16;

  template <class... Values>
  DLX_INLINE bool put(char tag, const Values&... values) {
    const size_t size = bytes_.size() + (1 + ... + sizeof(values));
    if (DLX_UNLIKELY(size > bytes_.capacity())) bytes_.reserve(2 * size);
    char* next = bytes_.end();
    *next++ = tag;
    ((std::memcpy(next, &values, sizeof(values)), next += sizeof(values)), ...);
    bytes_.set_size(size);
    return true;
  }

  bool add_int(PyObject* value, uint8_t sees) {
    int overflow = 0;
    const int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
    // Guard "constant int"
    if ((sees & kValue) != 0) put('I', number);
    // Guard "int of one"
    if ((sees & kOne) != 0 && number == 1) put('1');
    // Guard "aligned int"
    if ((sees & kAlignment) != 0 && number % 16 == 0) put('D');
    // Guard "wide int"
    if (number != static_cast<int32_t>(number)) put('w');
    // Guard "unsigned int"
    if (overflow != 0) return false;
    return put('i');
  }

  bool add_tensor(PyObject* tensor, uint8_t sees) {
    void* address = nullptr;
    if (!find_address(tensor, device_, address)) return false;
    // Guard "aligned tensor"
    if ((sees & kAlignment) != 0 && reinterpret_cast<uintptr_t>(address) % 16 == 0) put('D');
    // Guard "tensor dtype": torch's own code, since DLPack has one for several of these.
    put('d', unwrap(tensor).scalar_type());
    return put('t');
  }

  bool add_tuple(PyObject* tuple, bool is_constant, int depth) {
    // Guard "named tuple"
    if (!PyTuple_CheckExact(tuple)) {
      PyObject* fields = _PyType_Lookup(Py_TYPE(tuple), NAME("_fields"));
      if (fields == nullptr || !add(fields, kValue, depth + 1)) return false;
      add(attribute(reinterpret_cast<PyObject*>(Py_TYPE(tuple)), NAME("__name__")).get());
    }
    // Guard "tuple length"
    put('(', PyTuple_GET_SIZE(tuple));
    for (PyObject* item : items(tuple)) {
      // Guard "tuple item"
      if (!add(item, is_constant ? kValue : kOne | kAlignment, depth + 1)) return false;
    }
    return true;
  }

  bool add_object(PyObject* value, int depth) {
    const auto by = [&](char tag, const py::Ref& part) {
      // Guard "constant object"
      if (depth == kMostNested || !add(part.get(), kValue, depth + 1)) return false;
      return put(tag);
    };
    if (op::has_type(value, known.dtype)) return by('d', attribute(value, NAME("name")));
    if (op::has_type(value, known.constant)) return by('c', attribute(value, NAME("value")));
    if (op::has_type(value, known.descriptor)) return by('m', call(known.describe_type, {value}));
    if (!op::has_type(value, known.function)) return false;
    // Triton computes the hash again after a change of the source.
    const py::Ref hash = attribute(value, NAME("hash"));
    return hash.get() != Py_None && by('h', hash) && by('j', attribute(value, NAME("_fn_name")));
  }

  c10::SmallVector<char, 1024> bytes_;
  int device_;
};

}  // namespace torch_dlpack_ext::triton
