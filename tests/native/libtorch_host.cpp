// dlx/libtorch.h behind a C interface, so that Python's tests can drive it. Each function returns
// the message of what it has thrown, or NULL.
#include <dlx/libtorch.h>

#include <exception>
#include <optional>
#include <string>
#include <vector>

namespace {

using tvm::ffi::Function;

template <class Body>
const char* attempt(const Body& body) {
  static std::string message;
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}

// From a tensor's `_cdata`.
at::Tensor tensor_at(c10::TensorImpl* impl) {
  return at::Tensor(
      c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(impl));
}

}  // namespace

extern "C" const char* load(const char* space, const char* path) {
  return attempt([&] { dlx::libtorch::load_operators(space, path); });
}

// Calls a global function with a tensor in each form that call() converts, and with other values.
// If that returns a tensor, `result` becomes it.
extern "C" const char* call(const char* name, c10::TensorImpl* given, c10::TensorImpl* result) {
  return attempt([&] {
    const at::Tensor x = tensor_at(given);
    const tvm::ffi::Any returned = dlx::libtorch::call(
        Function::GetGlobalRequired(name), x, std::optional(x), std::optional<at::Tensor>(),
        std::vector{x, x}, at::kHalf, x.device(), 3, 0.5, "text");
    if (returned != nullptr) {
      tensor_at(result).set_data(dlx::libtorch::to_torch(returned.cast<tvm::ffi::Tensor>()));
    }
  });
}
