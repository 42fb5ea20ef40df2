// Typed kernels that are exported as tvm-ffi functions.
#include <dlx/tvm_ffi.h>

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <tuple>
#include <vector>

namespace {

using namespace dlx;

template <class T>
void affine(RowsIn<T, '*', 'd'> x, std::optional<In<T, 'd'>> bias, float scale,
            Out<T, '*', 'd'> y) {
  for (int64_t row = 0; row < x.size(0); ++row) {
    for (int64_t at = 0; at < x.size(1); ++at) {
      y(row, at) = x(row, at) * scale + (bias ? static_cast<float>((*bias)(at)) : 0);
    }
  }
}

// The size has another name than its letter, and a letter is the name of another argument.
void head(In<float, 'n', "k+r"_axis> x, Size<'k'> count, double n, Out<float, 'n', 'k'> values,
          Scratch<float, 'k'> row_copy, Out<int64_t> total) {
  for (int64_t row = 0; row < x.size(0); ++row) {
    for (int64_t at = 0; at < count; ++at) row_copy(at) = x(row, at);
    for (int64_t at = 0; at < count; ++at) values(row, at) = row_copy(at) + static_cast<float>(n);
  }
  total() = values.element_count();
}

// The result's dtype is neither fixed nor an input's.
template <class From, class To>
void convert(In<From, '*'> x, Out<To, '*'> y) {
  for (int64_t at = 0; at < x.size(0); ++at) y(at) = x(at);
}

void accumulate_(InOut<float, 'n'> y, StridedIn<float, 'n'> x) {
  if (x.size(0) == 0) throw std::out_of_range("no elements");
  for (int64_t at = 0; at < x.size(0); ++at) y(at) += x(at);
}

auto echo(In<float> /*x*/, int16_t count, bool flag, const std::string& text,
          const std::vector<int64_t>& sizes, std::optional<double> limit) {
  return std::tuple(count, flag, text, sizes, limit);
}

void place(In<float, 'n'> /*x*/, InOut<float, 'n'> /*y*/, Size<'n'> /*n*/, OnGpu /*gpu*/) {}

int64_t typed_stream(In<float, '*'> /*x*/, Scratch<float, '*'> /*room*/, OnAnyDevice on) {
  return reinterpret_cast<int64_t>(on.stream);
}

}  // namespace

DLX_EXPORT_KERNEL(affine, DLX_FOR_DTYPES(affine, float, Half, BFloat16), "x", "bias=None", "*",
                  "scale=1.0", "y");
DLX_EXPORT_KERNEL(head, head, "x", "count", "n=0.0", "values", "row_copy", "total");
DLX_EXPORT_KERNEL(widen,
                  variants(convert<Half, float>, convert<BFloat16, float>, convert<float, double>),
                  "x", "y");
DLX_EXPORT_KERNEL(to_half, (convert<float, Half>), "x", "y");
DLX_EXPORT_KERNEL(to_bfloat16, (convert<float, BFloat16>), "x", "y");
DLX_EXPORT_KERNEL(accumulate_, accumulate_, "y", "x");
DLX_EXPORT_KERNEL(echo, echo, "x", "count", "flag", "text", "sizes=[1, 2]", "limit=None");
DLX_EXPORT_KERNEL(only_on_gpu_, place, "x", "y", "n").non_differentiable("y");
DLX_EXPORT_KERNEL(typed_stream, typed_stream, "x", "room");
