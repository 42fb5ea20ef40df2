// The kernel of examples/typed/rmsnorm.cpp as a torch extension, to compare compile times.
#include <torch/extension.h>

#include <cmath>

namespace {

at::Tensor rmsnorm(const at::Tensor& x, const at::Tensor& weight, double eps) {
  TORCH_CHECK(x.is_cpu() && x.is_contiguous() && weight.is_contiguous());
  TORCH_CHECK(weight.dim() == 1 && weight.size(0) == x.size(-1));
  at::Tensor y = at::empty_like(x);
  const float* in = x.const_data_ptr<float>();
  const float* weights = weight.const_data_ptr<float>();
  auto* out = y.mutable_data_ptr<float>();
  const int64_t width = weight.size(0);
  for (int64_t row = 0; row < x.numel(); row += width) {
    double squares = 0;
    for (int64_t at = row; at < row + width; ++at) squares += in[at] * in[at];
    const double scale = 1 / std::sqrt(squares / static_cast<double>(width) + eps);
    for (int64_t at = 0; at < width; ++at)
      out[row + at] = static_cast<float>(in[row + at] * scale * weights[at]);
  }
  return y;
}

}  // namespace

PYBIND11_MODULE(rmsnorm_torch, module) { module.def("rmsnorm", rmsnorm); }
