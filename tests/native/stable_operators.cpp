// The operators of cpp_operators.cpp through the stable ABI, from torch 2.10.
#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>

namespace {

using Tensor = const torch::stable::Tensor&;

void four(Tensor /*out*/, Tensor /*x*/, Tensor /*weight*/, double /*eps*/) {}

void twelve(Tensor /*out*/, Tensor /*q*/, Tensor /*k*/, Tensor /*v*/, Tensor /*pages*/,
            Tensor /*lengths*/, const std::optional<torch::stable::Tensor>& /*bias*/,
            int64_t /*window*/, int64_t /*heads*/, double /*scale*/, double /*cap*/,
            bool /*causal*/) {}

double measure(Tensor x, int64_t times, double plus) {
  return static_cast<double>(x.numel() * times) + plus;
}

}  // namespace

STABLE_TORCH_LIBRARY(stable, library) {
  library.def("four(Tensor(a!) out, Tensor x, Tensor weight, float eps) -> ()");
  library.def(
      "twelve(Tensor(a!) out, Tensor q, Tensor k, Tensor v, Tensor pages, Tensor lengths, "
      "Tensor? bias, int window, int heads, float scale, float cap, bool causal) -> ()");
  library.def("measure(Tensor x, int times, float plus=0.5) -> float");
}

STABLE_TORCH_LIBRARY_IMPL(stable, CPU, library) {
  library.impl("four", TORCH_BOX(&four));
  library.impl("twelve", TORCH_BOX(&twelve));
  library.impl("measure", TORCH_BOX(&measure));
}
