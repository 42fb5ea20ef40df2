// An argument of a kernel that its operator allocates.
#pragma once

#include "../dispatcher_internals.h"

#include <cstddef>
#include <cstdint>
#include <optional>

#include "../reader.h"
#include "../signature.h"

namespace torch_dlpack_ext::op {

// Empty for anything but a torch.dtype.
std::optional<c10::ScalarType> as_dtype(PyObject* value);

class Output {
 public:
  // From an OutputSpec.
  explicit Output(const Reader& description);

  // `values` are the operator's arguments. An output with a declared shape takes the one at
  // `shapes`, which is packed as in PackedShapes, and moves that on. Where `buffer` is the place of
  // one among `values`, this checks and returns that. Otherwise it allocates.
  dlx::python::Ref obtain(const Signature& signature, PyObject* const* values,
                          const int64_t*& shapes, PyObject* const* buffer) const;

  size_t position;  // among the kernel's arguments

 private:
  dlx::python::Ref obtain_described(const Signature& signature, PyObject* const* values,
                                    PyObject* const* buffer) const;

  Py_ssize_t like_;  // a parameter; -1 for the first tensor
  bool has_shape_;
  std::optional<c10::ScalarType> dtype_;
  Py_ssize_t dtype_from_;  // a parameter; -1 for none
  PyObject* describe_;     // the user's function of the operator's arguments; NULL for none
  PyObject* make_;         // takes any result of that function, and the first tensor
};

}  // namespace torch_dlpack_ext::op
