// Somebody's C++ operators, for the boxed route's tests and benchmarks.
#include <ATen/core/Tensor.h>
#include <torch/library.h>

#include <new>
#include <stdexcept>
#include <string>

namespace {

using Tensor = const at::Tensor&;

void four(Tensor /*out*/, Tensor /*x*/, Tensor /*weight*/, double /*eps*/) {}

void twelve(Tensor /*out*/, Tensor /*q*/, Tensor /*k*/, Tensor /*v*/, Tensor /*pages*/,
            Tensor /*lengths*/, const std::optional<at::Tensor>& /*bias*/, int64_t /*window*/,
            int64_t /*heads*/, double /*scale*/, double /*cap*/, bool /*causal*/) {}

void fail(const std::string& kind) {
  if (kind == "invalid") throw std::invalid_argument(kind);
  if (kind == "range") throw std::out_of_range(kind);
  if (kind == "overflow") throw std::overflow_error(kind);
  if (kind == "memory") throw std::bad_alloc();
  if (kind == "number") throw 1;  // NOLINT(*-exception-baseclass): some libraries do
  TORCH_CHECK_NOT_IMPLEMENTED(false, kind);
}

}  // namespace

TORCH_LIBRARY(cpp, library) {
  library.def("four(Tensor(a!) out, Tensor x, Tensor weight, float eps) -> ()");
  library.def(
      "twelve(Tensor(a!) out, Tensor q, Tensor k, Tensor v, Tensor pages, Tensor lengths, "
      "Tensor? bias, int window, int heads, float scale, float cap, bool causal) -> ()");
  library.def("fail(str kind) -> ()", fail);
}

TORCH_LIBRARY_IMPL(cpp, CPU, library) {
  library.impl("four", four);
  library.impl("twelve", twelve);
}
