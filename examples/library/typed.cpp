// Typed kernels. Their declarations and their checks follow from their signatures.
#include <dlx/tvm_ffi.h>

#include <cmath>
#include <cstdint>

namespace {

using namespace dlx;

template <class T>
void silu(In<T, '*'> x, Out<T, '*'> y) {
  for (int64_t at = 0; at < x.size(0); ++at) y(at) = x(at) / (1 + std::exp(-x(at)));
}

// A token has any number of heads, and each head is two halves of h elements.
template <class Heads>
void rotate(const Heads& x, const In<float, 't', 'h'>& cos, const In<float, 't', 'h'>& sin) {
  const int64_t half = cos.size(1);
  for (int64_t row = 0; row < x.size(0) * x.size(1); ++row) {
    const int64_t token = row % x.size(1);
    for (int64_t head = 0; head < x.size(2); head += 2 * half) {
      for (int64_t at = 0; at < half; ++at) {
        float& first = x(row / x.size(1), token, head + at);
        float& second = x(row / x.size(1), token, head + half + at);
        const float turned = first * cos(token, at) - second * sin(token, at);
        second = second * cos(token, at) + first * sin(token, at);
        first = turned;
      }
    }
  }
}

void rotary_(InOut<float, 'b', 't', "q*2*h"_axis> query, InOut<float, 'b', 't', "k*2*h"_axis> key,
             In<float, 't', 'h'> cos, In<float, 't', 'h'> sin) {
  rotate(query, cos, sin);
  rotate(key, cos, sin);
}

}  // namespace

DLX_EXPORT_KERNEL(silu, DLX_FOR_DTYPES(silu, float, Half, BFloat16), "x", "y");
DLX_EXPORT_KERNEL(rotary_, rotary_, "query", "key", "cos", "sin");
