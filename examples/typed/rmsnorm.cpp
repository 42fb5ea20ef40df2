// One binary for torch, NumPy and JAX, which also serves as a torch operator.
#include <dlx/nanobind.h>

#include <cmath>

using namespace dlx;

void rmsnorm(In<float, '*', 'd'> x, In<float, 'd'> weight, double eps, Out<float, '*', 'd'> y) {
  const int64_t width = x.size(1);
  for (int64_t row = 0; row < x.size(0); ++row) {
    double squares = 0;
    for (int64_t at = 0; at < width; ++at) squares += x(row, at) * x(row, at);
    const double scale = 1 / std::sqrt(squares / static_cast<double>(width) + eps);
    for (int64_t at = 0; at < width; ++at) {
      y(row, at) = static_cast<float>(x(row, at) * scale * weight(at));
    }
  }
}

NB_MODULE(rmsnorm, m) { def(m, "rmsnorm", rmsnorm, "x"_a, "weight"_a, "eps"_a = 1e-6, "y"_a); }
