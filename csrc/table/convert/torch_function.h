// Keeping __torch_function__ overrides and modes out of our own calls into torch.
#pragma once

#include "../torch/internals.h"

namespace torch_dlpack_ext {

// For a scope. It also puts back a pending redispatch.
class NoTorchFunction {
 public:
  NoTorchFunction() { State::set_disabled_state(at::impl::ALL_DISABLED); }
  NoTorchFunction(const NoTorchFunction&) = delete;
  NoTorchFunction& operator=(const NoTorchFunction&) = delete;
  ~NoTorchFunction() { State::set_state(before_); }

 private:
  using State = at::impl::PythonTorchFunctionTLS;
  State before_ = State::get_state();
};

}  // namespace torch_dlpack_ext
