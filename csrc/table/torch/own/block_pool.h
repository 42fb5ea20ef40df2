// Memory for the structs of exports. Most last for one call, so a few are kept for the next.
// Free of torch and Python.
#pragma once

#include <algorithm>
#include <cstddef>
#include <new>

#include <dlx/core/config.h>

namespace torch_dlpack_ext {

// Every block comes from the heap, so any thread may free any of them, and the cost of one does not
// depend on how many others live.
class BlockPool {
 public:
  // Needs the GIL.
  DLX_INLINE static void* allocate(size_t bytes, size_t /*alignment*/) {
    if (DLX_UNLIKELY(kMostSpares == 0 || spare_count_ == 0 || bytes > kLeastBytes)) {
      return ::operator new(std::max(bytes, kLeastBytes));
    }
    return spares_[--spare_count_];
  }

  // On any thread.
  static void deallocate(void* block, size_t /*alignment*/) noexcept { ::operator delete(block); }

  // Frees a block, or keeps it for allocate(). Needs the GIL.
  DLX_INLINE static void recycle(void* block) noexcept {
    if (DLX_UNLIKELY(spare_count_ == kMostSpares)) return ::operator delete(block);
    spares_[spare_count_++] = block;
  }

 private:
  static constexpr size_t kLeastBytes = 256;
  // Without a GIL nothing would guard the spares, and the sanitiser must see each free.
#if defined(Py_GIL_DISABLED) || defined(__SANITIZE_ADDRESS__)
  static constexpr size_t kMostSpares = 0;
#else
  static constexpr size_t kMostSpares = 32;
#endif

  static inline void* spares_[kMostSpares + 1];
  static inline size_t spare_count_ = 0;
};

}  // namespace torch_dlpack_ext
