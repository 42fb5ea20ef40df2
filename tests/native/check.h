// The little that the C++ tests need. A failed check ends the process, and pytest shows why.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <cstring>

#include <dlx/abi.h>
#include <dlx/error.h>

#define CHECK(...) check::that(static_cast<bool>(__VA_ARGS__), #__VA_ARGS__, __LINE__)
#define CHECK_FAILS(kind, words, ...) \
  check::fails(dlx::ErrorKind::kind, words, __LINE__, [&] { static_cast<void>(__VA_ARGS__); })

namespace check {

inline int passed = 0;

inline void that(bool holds, const char* what, int line) {
  if (!holds) {
    std::fprintf(stderr, "line %d: %s\n", line, what);
    std::abort();
  }
  ++passed;
}

template <class Action>
void fails(dlx::ErrorKind kind, const char* words, int line, const Action& action) {
  try {
    action();
  } catch (const dlx::Error& error) {
    that(error.kind() == kind && std::strstr(error.what(), words) != nullptr, error.what(), line);
    return;
  }
  that(false, "nothing was thrown", line);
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

}  // namespace check
