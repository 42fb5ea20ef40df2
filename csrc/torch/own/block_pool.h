// Memory for the table's managed tensors, which can tell its own blocks from foreign memory.
//
// Consumers hand a tensor back inside a struct of their own, and only its shape pointer still
// leads to our block. Asking the pool recognises that without reading around a foreign pointer.
// Free of torch and Python. Any thread may free a block, also after its maker ended or a fork.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include <dlx/config.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, size)
#define ASAN_UNPOISON_MEMORY_REGION(address, size)
#endif

namespace torch_dlpack_ext {

// A fixed arena of slots. Larger blocks, and those that find it full, come from the heap and are
// listed until they are freed.
class BlockPool {
 public:
  static constexpr size_t kSlotBytes = 256;
  static constexpr uint32_t kSlots = 4096;

  // On any thread.
  DLX_INLINE static void* allocate(size_t bytes, size_t /*alignment*/) {
    uint32_t& group = shared_group_;
    if (DLX_UNLIKELY(group == kNoGroup)) group = first_group();
    return allocate_in<Half::kShared>(group, bytes);
  }

  // For callers that one lock keeps apart. They have half of the arena to themselves, which saves
  // an atomic exchange: a quarter of an export.
  DLX_INLINE static void* allocate_serially(size_t bytes) {
    return allocate_in<Half::kSerial>(serial_group_, bytes);
  }

  DLX_INLINE static void deallocate(void* block, size_t /*alignment*/) noexcept {
    const uintptr_t offset = arena_offset(reinterpret_cast<uintptr_t>(block));
    if (DLX_UNLIKELY(offset >= sizeof(arena_))) return deallocate_listed(block);
    ASAN_POISON_MEMORY_REGION(block, kSlotBytes);
    busy_[offset / kSlotBytes].store(false, std::memory_order_release);
  }

  // Whether a block that has not been freed starts at `address`.
  DLX_INLINE static bool is_live(uintptr_t address) noexcept {
    const uintptr_t offset = arena_offset(address);
    if (offset >= sizeof(arena_)) return is_listed(address);
    return offset % kSlotBytes == 0 && busy_[offset / kSlotBytes].load(std::memory_order_acquire);
  }

 private:
  enum class Half : uint8_t { kSerial, kShared };
  static constexpr uint32_t kHalfSlots = kSlots / 2;
  // Staying within one small group keeps a call's blocks in the cache.
  static constexpr uint32_t kGroupSlots = 8;
  static constexpr uint32_t kNoGroup = kSlots;

  DLX_INLINE static uintptr_t arena_offset(uintptr_t address) noexcept {
    return address - reinterpret_cast<uintptr_t>(arena_);
  }

  template <Half kHalf>
  DLX_INLINE static void* claim(uint32_t group) noexcept {
    const uint32_t first = group + (kHalf == Half::kShared ? kHalfSlots : 0);
    for (uint32_t slot = first; slot < first + kGroupSlots; ++slot) {
      if (busy_[slot].load(std::memory_order_acquire)) continue;
      if constexpr (kHalf == Half::kSerial) {
        busy_[slot].store(true, std::memory_order_relaxed);
      } else if (busy_[slot].exchange(true, std::memory_order_acquire)) {
        continue;
      }
      ASAN_UNPOISON_MEMORY_REGION(arena_[slot], kSlotBytes);
      return arena_[slot];
    }
    return nullptr;
  }

  template <Half kHalf>
  DLX_INLINE static void* allocate_in(uint32_t& group, size_t bytes) {
    for (int tries = 0; bytes <= kSlotBytes && tries < 4; ++tries) {
      if (void* block = claim<kHalf>(group)) return block;
      group = (group + kGroupSlots) % kHalfSlots;
    }
    return allocate_listed(bytes);
  }

  // Threads start a cache line of flags apart.
  static uint32_t first_group() noexcept {
    static std::atomic<uint32_t> threads{0};
    return threads.fetch_add(1) * 64 % kHalfSlots;
  }

  DLX_NOINLINE static void* allocate_listed(size_t bytes);
  DLX_NOINLINE static void deallocate_listed(void* block) noexcept;
  static bool is_listed(uintptr_t address) noexcept;

  alignas(64) static inline std::byte arena_[kSlots][kSlotBytes];
  alignas(64) static inline std::atomic<bool> busy_[kSlots];
  static inline uint32_t serial_group_ = 0;
  static inline thread_local uint32_t shared_group_ = kNoGroup;
};

}  // namespace torch_dlpack_ext
