// The autograd kernel of a declared operator: the forward runs, and backward() raises. Torch's own
// fallback would leave out the arguments that an operator mutates, whose gradients are then wrong.
#pragma once

#include "declared_operator.h"

#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

DLX_BEGIN_NAMESPACE
namespace libtorch::detail {

// Gives `written` a history that leads to `sources`, and through which no gradient can pass.
struct MissingGradient : torch::autograd::Function<MissingGradient> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& written,
                            at::TensorList /*sources*/, const std::string& name) {
    context->mark_dirty({written});
    context->saved_data["name"] = name;
    return written;
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& /*given*/) {
    fail(ErrorKind::kRuntime, context->saved_data["name"].toStringRef(),
         " has no gradient in C++; call it under torch::NoGradGuard, or inside an autograd "
         "Function");
  }
};

class NoGradient : public c10::OperatorKernel {
 public:
  NoGradient(const c10::FunctionSchema& schema, const JsonObject& declared) {
    std::vector<std::string> exempt;
    using Names = tvm::ffi::Array<tvm::ffi::String>;
    for (const auto& each : member<Names>(declared, "non_differentiable", false)) {
      const std::optional<int> at = schema.argumentIndexWithName(exempt.emplace_back(each));
      if (!at || !is_mutated(schema.arguments()[*at])) {
        fail(ErrorKind::kValue, "`non_differentiable` has ", exempt.back(),
             ", which is no mutated argument; name one");
      }
    }
    for (const c10::Argument& each : schema.arguments()) {
      const bool is_exempt = std::count(exempt.begin(), exempt.end(), each.name()) != 0;
      writes_.push_back(is_exempt          ? Write::kExempt
                        : is_mutated(each) ? Write::kRecorded
                                           : Write::kNone);
    }
  }

  void operator()(const c10::OperatorHandle& self, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    bool is_plain = true;
    for (const c10::IValue& each : torch::jit::last(*stack, writes_.size())) {
      for_each_tensor(each, [&](const at::Tensor& tensor) DLX_INLINE_LAMBDA {
        is_plain &= tensor.unsafeGetTensorImpl()->autograd_meta() == nullptr;
      });
    }
    if (!is_plain) return call_and_record(self, keys, stack);
    self.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
  }

 private:
  DLX_NOINLINE void call_and_record(const c10::OperatorHandle& self, c10::DispatchKeySet keys,
                                    torch::jit::Stack* stack) const {
    const size_t first = stack->size() - writes_.size();
    std::vector<at::Tensor> sources;
    for (size_t at = first; at < stack->size(); ++at) {
      for_each_tensor((*stack)[at], [&](const at::Tensor& tensor) {
        if (tensor._fw_grad(0).defined()) {
          fail(ErrorKind::kRuntime, self.schema().name(),
               " has no forward-mode derivative in C++; pass the primal");
        }
        if (tensor.requires_grad() && c10::GradMode::is_enabled()) sources.push_back(tensor);
      });
    }
    if (sources.empty()) return self.redispatchBoxed(keys & c10::after_autograd_keyset, stack);

    std::vector<at::Tensor> written = find_written(self, stack->data() + first, sources);
    self.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
    for (size_t at = first; at < stack->size(); ++at) {
      if (is_mutated(self.schema().returns()[at - first])) continue;
      for_each_tensor((*stack)[at], [&](const at::Tensor& result) { written.push_back(result); });
    }
    for (const at::Tensor& each : written) {
      if (!each.is_floating_point() && !each.is_complex()) continue;
      MissingGradient::apply(each, at::TensorList(sources), self.schema().name());
    }
  }

  // A parameter can get no history. It may be updated only where nothing else needs a gradient.
  std::vector<at::Tensor> find_written(const c10::OperatorHandle& self, const c10::IValue* values,
                                       at::TensorList sources) const {
    std::vector<at::Tensor> written;
    for (size_t at = 0; at < writes_.size(); ++at) {
      if (writes_[at] == Write::kNone) continue;
      for_each_tensor(values[at], [&](const at::Tensor& tensor) {
        const at::TensorBase& base = tensor.is_view() ? tensor._base() : tensor;
        const char* problem = nullptr;
        if (base.is_leaf() && base.requires_grad()) {
          if (writes_[at] == Write::kRecorded && sources.size() > 1)
            problem = "a leaf that requires grad";
        } else if (writes_[at] == Write::kRecorded) {
          written.push_back(tensor);
        } else if (tensor.requires_grad()) {
          problem = "which is non_differentiable but has a history";
        }
        if (problem == nullptr) return;
        fail(ErrorKind::kRuntime, self.schema().name(), " writes to ",
             self.schema().arguments()[at].name(), ", ", problem,
             "; call it under torch::NoGradGuard");
      });
    }
    return written;
  }

  enum class Write : uint8_t { kNone, kRecorded, kExempt };
  std::vector<Write> writes_;  // for each argument
};

}  // namespace libtorch::detail
DLX_END_NAMESPACE
