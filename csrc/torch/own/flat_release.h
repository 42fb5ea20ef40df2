// Freeing a long chain of owners without a long chain of calls.
#pragma once

#include <cstddef>

namespace torch_dlpack_ext {

// Calls `release(owner)`: now or, deep inside other such calls, before the outermost one returns.
// Each round trip through another library adds an owner that holds the one before it.
inline void release_flat(void (*release)(void*) noexcept, void* owner) noexcept {
  constexpr int kMostNested = 32;
  constexpr size_t kMostWaiting = 16;
  static thread_local struct {
    int depth;
    size_t first;
    size_t end;
    struct {
      void (*release)(void*) noexcept;
      void* owner;
    } waiting[kMostWaiting];
  } own_thread;
  auto& thread = own_thread;
  if (thread.depth >= kMostNested && thread.end - thread.first < kMostWaiting) {
    thread.waiting[thread.end++ % kMostWaiting] = {release, owner};
    return;
  }
  ++thread.depth;
  release(owner);
  while (thread.first != thread.end && thread.depth == 1) {
    const auto next = thread.waiting[thread.first++ % kMostWaiting];
    next.release(next.owner);
  }
  --thread.depth;
}

}  // namespace torch_dlpack_ext
