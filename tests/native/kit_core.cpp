// Unit tests of the kit's half that needs no Python.
#include <dlx/dlx.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <list>
#include <memory>
#include <new>
#include <type_traits>
#include <utility>
#include <vector>

#define DOCTEST_CONFIG_IMPLEMENT_WITH_MAIN
#include "foreign.h"

namespace {

using Numbers = std::vector<int64_t>;
constexpr int64_t kHuge = int64_t{1} << 62;

int allocations = 0;
size_t allocated_bytes = 0;
bool out_of_memory = false;

bool equal(dlx::Extents extents, const Numbers& expected) {
  return std::equal(extents.begin(), extents.end(), expected.begin(), expected.end());
}

struct CountDestruction {
  void operator()(int* count) const { ++*count; }
};
using Owner = std::unique_ptr<int, CountDestruction>;

// A description of `shape` and `strides`, which must outlive it.
DLTensor describe(Numbers& shape, Numbers* strides = nullptr,
                  DLDataType dtype = dlx::dtype_of<float>) {
  alignas(64) static float memory[64];
  const auto rank = static_cast<int32_t>(shape.size());
  return {memory, dlx::kCpu, rank, dtype, shape.data(), strides ? strides->data() : nullptr, 0};
}

bool is_contiguous(Numbers shape, Numbers strides) {
  return dlx::View(describe(shape, &strides)).is_contiguous();
}

int64_t byte_count(Numbers shape, DLDataType dtype, uint64_t flags = 0) {
  return dlx::View(describe(shape, nullptr, dtype), flags).byte_count();
}

TEST_CASE("tensor owns once") {
  static_assert(!std::is_copy_constructible_v<dlx::Tensor>);
  static_assert(std::is_nothrow_move_constructible_v<dlx::Tensor>);
  Foreign first;
  Foreign second;
  {
    dlx::Tensor tensor = dlx::Tensor::adopt(&first.versioned);
    dlx::Tensor other = dlx::Tensor::adopt(&second.legacy);
    CHECK((other.format() == dlx::Format::kLegacy && other.view().stride(0) == 3));
    other = std::move(tensor);
    CHECK((first.deleted == 0 && second.deleted == 1));
  }
  CHECK((first.deleted == 1 && second.deleted == 1));

  dlx::Tensor empty;
  CHECK((!empty && empty.release() == nullptr && empty.release_legacy() == nullptr));
  CHECK_FAILS(kValue, "empty", empty.view());
}

TEST_CASE("tensor adopts odd producers") {
  Foreign future;
  future.versioned.version = {2, 0};
  CHECK_FAILS(kBuffer, "version 2.0", dlx::Tensor::adopt(&future.versioned));
  CHECK(future.deleted == 1);

  Foreign unowned;
  unowned.versioned.deleter = nullptr;
  CHECK(dlx::Tensor::adopt(&unowned.versioned).view().element_count() == 6);
}

TEST_CASE("tensor releases as either format") {
  Foreign foreign;
  CHECK(dlx::Tensor::adopt(&foreign.versioned).release() == &foreign.versioned);
  CHECK(dlx::Tensor::adopt(&foreign.legacy).release_legacy() == &foreign.legacy);
  {
    const auto upgraded = dlx::Tensor::adopt(dlx::Tensor::adopt(&foreign.legacy).release());
    const auto old = dlx::Tensor::adopt(dlx::Tensor::adopt(&foreign.versioned).release_legacy());
    CHECK(equal(upgraded.view().strides(), {3, 1}));
    CHECK((old.view().data<float>() == foreign.values && foreign.deleted == 0));
  }
  CHECK(foreign.deleted == 2);

  foreign.versioned.flags = dlx::kReadOnly;
  dlx::Tensor read_only = dlx::Tensor::adopt(&foreign.versioned);
  CHECK_FAILS(kBuffer, "read-only", read_only.release_legacy());
  CHECK((read_only && foreign.deleted == 2));
}

TEST_CASE("view counts") {
  CHECK(byte_count({}, dlx::dtype_of<double>) == 8);
  CHECK(byte_count({2, 0, 3}, dlx::dtype_of<double>) == 0);
  CHECK(byte_count({3}, {kDLInt, 4, 1}) == 2);
  CHECK(byte_count({3}, {kDLInt, 4, 1}, dlx::kPadded) == 3);
  CHECK(byte_count({3}, {kDLInt, 4, 2}) == 3);
  CHECK(byte_count({9}, {kDLInt, 6, 1}) == 7);
  CHECK(byte_count({kHuge}, {kDLInt, 4, 1}) == kHuge / 2);
  CHECK_FAILS(kBuffer, "overflow the byte count", byte_count({kHuge}, dlx::dtype_of<float>));
  CHECK_FAILS(kBuffer, "axis 1", byte_count({kHuge, 4}, dlx::dtype_of<bool>));
  CHECK_FAILS(kBuffer, "size -1 on axis 0", byte_count({-1}, dlx::dtype_of<bool>));
}

TEST_CASE("view contiguity") {
  CHECK(is_contiguous({2, 3}, {3, 1}));
  CHECK(is_contiguous({1, 3, 1}, {99, 1, -7}));
  CHECK(is_contiguous({0, 3}, {1, 5}));
  CHECK(!is_contiguous({2, 3}, {1, 2}));
  CHECK(!is_contiguous({2, 3}, {0, 1}));
}

TEST_CASE("view data") {
  Numbers shape{2, 3};
  DLTensor tensor = describe(shape);
  tensor.byte_offset = 8;
  const dlx::View view(tensor, dlx::kReadOnly);
  CHECK(view.data<const float>() == static_cast<float*>(tensor.data) + 2);
  CHECK((view.is_aligned(8) && !view.is_aligned(16) && view.size(1) == 3));
  CHECK_FAILS(kBuffer, "read-only", view.data<float>());
  CHECK_FAILS(kBuffer, "read-only", view.data<void>());
  CHECK_FAILS(kType, "expected dtype int32, got float32", view.data<const int32_t>());
  CHECK_FAILS(kValue, "axis 2", view.stride(2));
  tensor.byte_offset = 2;
  CHECK_FAILS(kBuffer, "not aligned", dlx::View(tensor).data<float>());
  tensor.device = {kDLMetal, 0};
  CHECK_FAILS(kBuffer, "handle", dlx::View(tensor).data<void>());
  tensor.data = nullptr;
  CHECK_FAILS(kBuffer, "NULL with 6", dlx::View(tensor).data<void>());
}

TEST_CASE("rank is refused before the shape is read") {
  Numbers shape{1};
  DLTensor tensor = describe(shape);
  tensor.ndim = dlx::kMaxRank + 1;
  CHECK_FAILS(kBuffer, "ndim is 1025", dlx::validate(tensor));
}

TEST_CASE("requirements say what came") {
  Numbers shape{2, 3};
  Numbers strides{1, 2};
  DLTensor tensor = describe(shape, &strides);
  tensor.byte_offset = 4;
  const dlx::View view(tensor, dlx::kReadOnly);
  constexpr dlx::Requirements kAny;
  kAny.dtype<float>().rank(2).device(kDLCPU).aligned(4).check(view);
  CHECK_FAILS(kType, "expected dtype float64, got float32", kAny.dtype<double>().check(view));
  CHECK_FAILS(kValue, "expected rank 3, got 2", kAny.rank(3).check(view));
  CHECK_FAILS(kValue, "expected device cuda:1, got cpu:0", kAny.device(kDLCUDA, 1).check(view));
  CHECK_FAILS(kBuffer, "shape (2, 3) with strides (1, 2)", kAny.contiguous().check(view));
  CHECK_FAILS(kBuffer, "aligned to 16 bytes, got data 4", kAny.aligned(16).check(view));
  CHECK_FAILS(kBuffer, "got a read-only", kAny.writable().check(view));
}

TEST_CASE("builder allocates once and linearly") {
  std::vector<size_t> sizes;
  for (const int rank : {0, 8, 80, 800}) {
    const Numbers shape(rank, 1);
    for (const auto format : {dlx::Format::kVersioned, dlx::Format::kLegacy}) {
      allocations = 0;
      dlx::Builder builder(std::array<float, 1>{}, rank);
      const dlx::Tensor tensor = builder.data(builder.owner().data()).shape(shape).build(format);
      CHECK((allocations == 1 && tensor.format() == format && tensor.view().rank() == rank));
    }
    sizes.push_back(allocated_bytes - 2 * sizeof(int64_t) * rank);
  }
  CHECK(std::equal(sizes.begin() + 1, sizes.end(), sizes.begin()));
}

TEST_CASE("builder leaves the strides open after a view that has none") {
  Foreign foreign;
  const dlx::View view(foreign.legacy.dl_tensor);
  const dlx::Tensor reshaped = dlx::Builder(0, 2).like(view).shape({3, 2}).build();
  const dlx::Tensor strided = dlx::Builder(0, 2).strides({1, 2}).like(view).build();
  CHECK(equal(reshaped.view().strides(), {2, 1}));
  CHECK(equal(strided.view().strides(), {1, 2}));
}

TEST_CASE("builder takes any range") {
  const float values[12] = {};
  const uint8_t strides[] = {1, 2};
  const dlx::Tensor tensor = dlx::Builder(0, 2)
                                 .data(values)
                                 .shape(std::list<int>{2, 3})
                                 .strides(strides)
                                 .device({kDLCUDA, 1})
                                 .byte_offset(4)
                                 .flags(dlx::kCopied)
                                 .build();
  const dlx::View view = tensor.view();
  CHECK((equal(view.shape(), {2, 3}) && equal(view.strides(), {1, 2})));
  CHECK((view.flags() == (dlx::kReadOnly | dlx::kCopied) && view.device().device_id == 1));
  CHECK(view.data<const float>() == values + 1);
}

TEST_CASE("builder borrows from the owner in place") {
  struct alignas(128) Image {
    std::array<int64_t, 3> shape{2, 1, 3};
    float pixels[6] = {};
  };
  dlx::Builder builder(Image(), 3);
  Image& image = builder.owner();
  const dlx::Tensor tensor = builder.data(image.pixels).borrowed_shape(image.shape).build();
  CHECK(reinterpret_cast<uintptr_t>(&image) % 128 == 0);
  CHECK(tensor.view().shape().data() == image.shape.data());
  CHECK(equal(tensor.view().strides(), {3, 3, 1}));
  CHECK_FAILS(kValue, "has been used", builder.build());
}

TEST_CASE("builder frees once whatever happens") {
  int freed = 0;
  float value = 0;
  const auto start = [&](int rank) {
    dlx::Builder builder(Owner(&freed), rank);
    builder.data(&value);
    return builder;
  };
  start(1);
  CHECK_FAILS(kBuffer, "ndim is -1", start(-1));
  CHECK_FAILS(kBuffer, "ndim is 1025", start(1025));
  CHECK_FAILS(kValue, "shape has 1 values for rank 2", start(2).shape({3}));
  CHECK_FAILS(kValue, "strides has 2 values", start(1).borrowed_strides(Numbers{1, 1}));
  CHECK_FAILS(kValue, "on axis 1", start(2).shape(std::array<uint64_t, 2>{1, ~uint64_t{0}}));
  CHECK_FAILS(kBuffer, "shape is NULL", start(1).build());
  CHECK_FAILS(kBuffer, "on axis 1 is negative", start(2).shape({1, -3}).build());
  CHECK_FAILS(kBuffer, "on axis 1 overflows", start(2).shape({kHuge, 2}).build());
  CHECK_FAILS(kBuffer, "on axis 0 overflows", start(1).shape({3}).strides({kHuge}).build());
  CHECK_FAILS(kBuffer, "read-only", start(0).flags(dlx::kReadOnly).build(dlx::Format::kLegacy));
  CHECK(start(1).shape({-3}).build_unchecked().view().size(0) == -3);
  CHECK(freed == 12);

  DLManagedTensor* raw = start(0).build(dlx::Format::kLegacy).release_legacy();
  CHECK(freed == 12);
  raw->deleter(raw);
  CHECK(freed == 13);
}

TEST_CASE("running out of memory frees once") {
  int freed = 0;
  int failures = 0;
  Foreign foreign;
  const auto attempt = [&](const auto& action) {
    out_of_memory = true;
    try {
      action();
    } catch (const std::bad_alloc&) {
      ++failures;
    }
  };
  attempt([&] { const dlx::Builder builder(Owner(&freed), 1); });
  attempt([&] { dlx::Tensor::adopt(&foreign.legacy).release(); });
  CHECK((failures == 2 && freed == 1 && foreign.deleted == 1));
}

TEST_CASE("host copies are contiguous") {
  Foreign foreign;
  foreign.strides[1] = -1;
  foreign.versioned.dl_tensor.byte_offset = 8;
  const dlx::Tensor copy = dlx::copy_host(dlx::View(foreign.versioned.dl_tensor, dlx::kReadOnly));
  const float expected[] = {2, 1, 0, 5, 4, 3};
  CHECK(std::equal(expected, expected + 6, copy.view().data<float>()));
  CHECK((copy.view().flags() == dlx::kCopied && copy.view().is_aligned(64)));
  foreign.legacy.dl_tensor.device = {kDLCUDA, 0};
  CHECK_FAILS(kValue, "cuda:0", dlx::allocate_host(foreign.legacy.dl_tensor));
  CHECK_FAILS(kBuffer, "cuda:0", dlx::copy_host(dlx::View(foreign.legacy.dl_tensor)));
}

}  // namespace

DLX_NOINLINE void* operator new(size_t bytes) {
  if (std::exchange(out_of_memory, false)) throw std::bad_alloc();
  ++allocations;
  allocated_bytes = bytes;
  return std::malloc(bytes);
}
DLX_NOINLINE void operator delete(void* memory) noexcept { std::free(memory); }
DLX_NOINLINE void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }
