// Freeing a long chain of owners without a long chain of calls.
#pragma once

#include <cstddef>

#include <dlx/core/config.h>

namespace torch_dlpack_ext {

// Each round trip adds an owner that holds the one before it.
class FlatRelease {
 public:
  using Release = void (*)(void* owner) noexcept;

  // Not inlined, or g++ would look the thread's storage up again at each use.
  DLX_NOINLINE static FlatRelease& of_this_thread() noexcept {
    static thread_local FlatRelease state;
    return state;
  }

  // Calls `release(owner)`: now or, deep inside other such calls, before the outermost one returns.
  DLX_INLINE void run(Release release, void* owner) noexcept {
    if (DLX_UNLIKELY(depth_ >= kMostNested) && end_ - first_ < kMostWaiting) {
      waiting_[end_++ % kMostWaiting] = {release, owner};
      return;
    }
    ++depth_;
    release(owner);
    while (DLX_UNLIKELY(first_ != end_) && depth_ == 1) {
      const Waiting next = waiting_[first_++ % kMostWaiting];
      next.release(next.owner);
    }
    --depth_;
  }

 private:
  static constexpr int kMostNested = 32;
  static constexpr size_t kMostWaiting = 16;
  struct Waiting {
    Release release;
    void* owner;
  };

  int depth_;
  size_t first_;
  size_t end_;
  Waiting waiting_[kMostWaiting];
};

}  // namespace torch_dlpack_ext
