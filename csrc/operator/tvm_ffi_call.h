// Calling a tvm-ffi function through its C ABI, with all that tvm-ffi's own call gives it.
#pragma once

#include "../torch/compat.h"

#include <cstddef>

#include <dlx/python/object.h>

#include "tvm_ffi_abi.h"

namespace torch_dlpack_ext::op {

class NativeFunction {
 public:
  // From _operator/tvm.py's NativeFunction.
  explicit NativeFunction(PyObject* description);

  // The values are normalised, and their tensors are on the CUDA device `gpu`, or on the CPU if
  // that is -1. Empty, with nothing called,
  // where one of them has a type that only tvm-ffi's Python half can pass.
  dlx::python::Ref call(PyObject* const* values, size_t count, int gpu) const;

  // A function of tvm-ffi's ABI that ends as the call did whose Outcome it is given. Called through
  // tvm-ffi's Python half, it turns any result or error into just what that half would have.
  static int relay(void* self, const ffi::Any* args, int32_t count, ffi::Any* result) noexcept;

 private:
  class Arguments;
  struct Outcome {
    int code;
    ffi::Any result;
  };

  dlx::python::Ref to_python(const Outcome& outcome) const;
  bool pack(PyObject* value, ffi::Any& out) const;
  bool pack_list(PyObject* list, ffi::Any& out) const;
  void release(const ffi::Any& value) const;

  ffi::Library library_{};
  ffi::Function* function_;
  ffi::Function* make_array_;
  bool releases_gil_;
  dlx::python::Ref finish_;  // takes the address of an Outcome
  dlx::python::Ref dtypes_;  // torch's dtypes as tvm-ffi passes them, each packed in an int
  dlx::python::Ref owner_;   // keeps the functions alive
};

}  // namespace torch_dlpack_ext::op
