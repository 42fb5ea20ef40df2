// Typed kernels that use each kind of parameter.
#include <dlx/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

using namespace dlx;
namespace nb = nanobind;

template <class T>
void add_(StridedInOut<T, '*', 'd'> y, StridedIn<T, '*', 'd'> x,
          const std::optional<In<T, 'd'>>& bias, double scale) {
  for (int64_t row = 0; row < y.size(0); ++row) {
    for (int64_t at = 0; at < y.size(1); ++at) {
      y(row, at) += static_cast<T>(scale * x(row, at)) + (bias ? (*bias)(at) : 0);
    }
  }
}

template <class T>
void copy(In<T, '*'> x, Out<T, '*'> y) {
  std::copy_n(x.data(), x.element_count(), y.data());
}

void head(In<float, 'n', 'd'> x, Size<'k'> k, Out<float, 'n', 'k'> first, Out<int64_t> count) {
  if (k > x.size(1)) fail(ErrorKind::kValue, "k is too large");
  for (int64_t row = 0; row < x.size(0); ++row) {
    for (int64_t at = 0; at < k; ++at) first(row, at) = x(row, at);
  }
  count() = first.element_count();
}

void fixed(In<float, '_', 3> /*x*/, In<float, 'n', 'n'> /*square*/, Size<'n'> /*n*/) {}

void scalars(In<float> /*x*/, int64_t count, bool flag, const std::string& text,
             const std::vector<int64_t>& sizes, std::optional<double> limit, Out<double, 5> seen) {
  seen(0) = static_cast<double>(count);
  seen(1) = flag ? 1 : 0;
  seen(2) = static_cast<double>(text.size());
  seen(3) = static_cast<double>(sizes.size());
  seen(4) = limit.value_or(-1);
}

void count_gil(In<float, 'n'> x, Out<bool> held) {
  if (x.size(0) == 0) throw std::out_of_range("no elements");
  held() = python::holds_gil();
}

uintptr_t address(In<float, '*'> x, std::optional<InOut<float, '*'>> /*y*/) {
  return reinterpret_cast<uintptr_t>(x.data());
}

void fill_(InOut<float, '*'> y) { std::fill_n(y.data(), y.element_count(), 7.0F); }

auto place(In<float, '_'> /*x*/, In<float, '_'> /*y*/, OnAnyDevice on) {
  return std::tuple(static_cast<int>(on.device.device_type), on.device.device_id,
                    reinterpret_cast<uintptr_t>(on.stream));
}

// The caller gives the runtime's function, so that this module links to nothing.
void copy_on_gpu(In<float, 'n'> x, uintptr_t copy_async, Out<float, 'n'> y, OnGpu gpu) {
  constexpr int kDeviceToDevice = 3;
  reinterpret_cast<int (*)(void*, const void*, size_t, int, void*)>(copy_async)(
      y.data(), x.data(), x.size(0) * sizeof(float), kDeviceToDevice, gpu.stream);
}

void copy_on_cpu(In<float, 'n'> x, uintptr_t /*copy_async*/, Out<float, 'n'> y) {
  std::copy_n(x.data(), x.size(0), y.data());
}

}  // namespace

NB_MODULE(typed_kernels, m) {
  def(m, "add_", DLX_FOR_DTYPES(add_, float, double), "y"_a, "x"_a, "bias"_a = nb::none(),
      nb::kw_only(), "scale"_a = 1.0, "Adds to y.");
  def(m, "copy", DLX_FOR_DTYPES(copy, Half, BFloat16, Float8E4M3FN, bool), "x"_a, "y"_a);
  def(m, "head", head, "x"_a, "k"_a = 1, "first"_a, "count"_a);
  def(m, "fixed", fixed, "x"_a, "square"_a, "n"_a);
  def(m, "scalars", scalars, "x"_a, "count"_a, "flag"_a, "text"_a,
      "sizes"_a = std::vector<int64_t>{1, 2}, "limit"_a = nb::none(), "seen"_a);
  def(m, "with_gil", count_gil, "x"_a, "held"_a);
  def(m, "without_gil", count_gil, "x"_a, "held"_a, nb::call_guard<nb::gil_scoped_release>());
  def(m, "address", address, "x"_a, "y"_a = nb::none());
  def(m, "fill_", fill_, "y"_a);
  def(m, "place", place, "x"_a, "y"_a);
  def(m, "copy_anywhere", variants(copy_on_gpu, copy_on_cpu), "x"_a, "copy_async"_a, "y"_a);
  def(m, "copy_on_gpu", copy_on_gpu, "x"_a, "copy_async"_a, "y"_a);

  const auto nothing = [](In<float>, double) {};
  def(m, "keyword", nothing, "in"_a, "a"_a);
  def(m, "shown", nothing, "x"_a, "a"_a.sig("ONE") = 1.0);
  def(m, "infinite", nothing, "x"_a, "a"_a = HUGE_VAL);

  def(m, "rank", [](In<float, '_'>) { return 1; }, "x"_a);
  def(m, "rank", [](In<float, '_', '_'>) { return 2; }, "x"_a);
  m.def("rank", [](double) { return 0; });
}
