// What the kit's C++ tests share.
#pragma once

#include <doctest/doctest.h>

#include <dlx/core/abi.h>
#include <dlx/core/error.h>

// The expression throws a dlx::Error of that kind, whose message has those words.
#define CHECK_FAILS(expected, words, ...)                             \
  try {                                                               \
    static_cast<void>(__VA_ARGS__);                                   \
    FAIL_CHECK("nothing was thrown");                                 \
  } catch (const dlx::Error& error) {                                 \
    CHECK(error.kind() == dlx::ErrorKind::expected);                  \
    CHECK(doctest::String(error.what()) == doctest::Contains(words)); \
  }

// A foreign 2x3 float tensor in both formats, which counts the calls of its deleters.
struct Foreign {
  template <class Managed>
  static void count(Managed* managed) {
    ++static_cast<Foreign*>(managed->manager_ctx)->deleted;
  }

  float values[6] = {0, 1, 2, 3, 4, 5};
  int64_t shape[2] = {2, 3};
  int64_t strides[2] = {3, 1};
  int deleted = 0;
  DLManagedTensor legacy{
      {values, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, nullptr, 0}, this, count};
  DLManagedTensorVersioned versioned{
      dlx::kVersion,
      this,
      count,
      0,
      {values, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, strides, 0}};
};
