// Calling a tvm-ffi function with no Python in between, and with all that tvm-ffi's own call gives.
#pragma once

#include "../dispatcher_internals.h"

#include <bitset>
#include <cstddef>

#include "../reader.h"
#include "../signature.h"
#include "tvm_ffi_abi.h"

namespace torch_dlpack_ext::op {

class TvmFunction {
 public:
  // From a TvmFunctionSpec.
  explicit TvmFunction(const Reader& description);

  // The values are normalised, and their tensors are on the CUDA device `gpu`, or on the CPU if
  // that is -1. Empty, with nothing called, where one of them needs tvm.py.
  DLX_INLINE dlx::python::Ref call(PyObject* const* values, size_t count, int gpu) const {
    return function_ != nullptr ? call_through_abi(values, count, gpu) : call_object(values, count);
  }

  // A function of tvm-ffi's ABI that ends as the call did whose Outcome it is given. Called through
  // tvm-ffi's Python half, it turns any result or error into just what that half would have.
  static int relay(void* self, const ffi::Any* args, int32_t count, ffi::Any* result) noexcept;

 private:
  class Arguments;
  struct Outcome {
    int code;
    ffi::Any result;
  };

  dlx::python::Ref call_through_abi(PyObject* const* values, size_t count, int gpu) const;
  dlx::python::Ref call_object(PyObject* const* values, size_t count) const;
  dlx::python::Ref to_python(const Outcome& outcome) const;
  bool pack(PyObject* value, Access access, ffi::Any& out) const;
  bool pack_list(PyObject* list, Access access, ffi::Any& out) const;
  void release(const ffi::Any& value) const;

  PyObject* object_;
  PyObject* convert_;  // makes torch's values of those that tvm-ffi returns
  std::bitset<kMostArguments> written_;

  // The rest is set only where the release's ABI is known.
  ffi::Function* function_ = nullptr;
  ffi::Function* make_array_ = nullptr;
  ffi::Library library_{};
  bool releases_gil_ = false;
  PyObject* relay_ = nullptr;   // takes the address of an Outcome
  PyObject* dtypes_ = nullptr;  // torch's dtypes as tvm-ffi passes them, each packed in an int
};

}  // namespace torch_dlpack_ext::op
