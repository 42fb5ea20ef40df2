// Counts the pins on each piece of memory, and puts off its free until the last one is gone.
// Free of torch and Python. Any thread may call any function.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <new>
#include <thread>
#include <utility>

#ifndef _WIN32
#include <pthread.h>
#endif

#include <dlx/core/config.h>

namespace torch_dlpack_ext {

// Memory is known by the call that frees it: deleter(context).
struct Memory {
  void* context = nullptr;
  void (*deleter)(void*) = nullptr;
};

class PinTable {
 public:
  // Call once. A child of fork() then finds every lock open.
  static void guard_forks() {
#ifndef _WIN32
    const auto lock_all = [] {
      for (Shard& shard : shards_) shard.lock();
    };
    const auto unlock_all = [] {
      for (Shard& shard : shards_) shard.unlock();
    };
    pthread_atfork(lock_all, unlock_all, unlock_all);
#endif
  }

  // The context is not NULL. Throws std::bad_alloc.
  DLX_INLINE static void pin(Memory memory) {
    Shard& shard = shard_of(memory);
    const std::scoped_lock locked(shard);
    const uint32_t used = shard.used.load(std::memory_order_relaxed);
    if (DLX_UNLIKELY(2 * used >= shard.mask) && !shard.resize(2 * shard.mask + 1)) {
      throw std::bad_alloc();
    }
    Entry& entry = shard.entries[shard.find(memory)];
    if (entry.pins++ != 0) return;
    entry.memory = memory;
    shard.used.store(used + 1, std::memory_order_relaxed);
  }

  // The last pin makes the calls that free_when_unpinned() has put off.
  DLX_INLINE static void unpin(Memory memory) noexcept {
    Shard& shard = shard_of(memory);
    shard.lock();
    const uint32_t at = shard.find(memory);
    uint32_t frees = --shard.entries[at].pins == 0 ? shard.erase(at) : 0;
    shard.unlock();
    for (; DLX_UNLIKELY(frees != 0); --frees) memory.deleter(memory.context);
  }

  DLX_INLINE static void free_when_unpinned(Memory memory) {
    if (Shard& shard = shard_of(memory); shard.used.load(std::memory_order_acquire) != 0) {
      const std::scoped_lock locked(shard);
      if (Entry& entry = shard.entries[shard.find(memory)]; entry.pins != 0) {
        ++entry.put_off_frees;
        return;
      }
    }
    memory.deleter(memory.context);
  }

 private:
  struct Entry {
    Memory memory;
    uint32_t pins = 0;           // 0 for an empty entry
    uint32_t put_off_frees = 0;  // the slices of one storage share a context, and each frees it
  };

  // A hash table with linear probing, at most half full. Its lock is held for a few instructions,
  // and a mutex would double the time of an export.
  struct alignas(64) Shard {
    static constexpr uint32_t kLeastMask = 63;

    DLX_INLINE void lock() noexcept {
      while (DLX_UNLIKELY(is_locked.exchange(true, std::memory_order_acquire))) {
        std::this_thread::yield();
      }
    }
    DLX_INLINE void unlock() noexcept { is_locked.store(false, std::memory_order_release); }

    DLX_INLINE uint32_t home_of(Memory memory) const noexcept {
      return static_cast<uint32_t>(hash_of(memory) >> 26) & mask;
    }

    // The place of the memory's entry, or else the empty one where it belongs.
    DLX_INLINE uint32_t find(Memory memory) const noexcept {
      uint32_t at = home_of(memory);
      while (entries[at].pins != 0 && DLX_UNLIKELY(entries[at].memory.context != memory.context ||
                                                   entries[at].memory.deleter != memory.deleter)) {
        at = (at + 1) & mask;
      }
      return at;
    }

    // Returns the frees that were put off. Later entries move up, so that find() meets no gap.
    DLX_INLINE uint32_t erase(uint32_t gap) noexcept {
      const uint32_t frees = std::exchange(entries[gap].put_off_frees, 0);
      for (uint32_t at = (gap + 1) & mask; entries[at].pins != 0; at = (at + 1) & mask) {
        if (((at - home_of(entries[at].memory)) & mask) < ((at - gap) & mask)) continue;
        entries[std::exchange(gap, at)] = std::exchange(entries[at], {});
      }
      const uint32_t left = used.load(std::memory_order_relaxed) - 1;
      used.store(left, std::memory_order_release);
      if (DLX_UNLIKELY(mask > kLeastMask && left < mask / 8)) resize(mask / 2);
      return frees;
    }

    // False, with nothing changed, where there is no memory for it.
    DLX_COLD bool resize(uint32_t new_mask) noexcept {
      new_mask |= kLeastMask;
      auto* fresh = new (std::nothrow) Entry[size_t{new_mask} + 1];
      if (fresh == nullptr) return false;
      const Entry* old = std::exchange(entries, fresh);
      const uint32_t old_mask = std::exchange(mask, new_mask);
      for (uint32_t at = 0; old != nullptr && at <= old_mask; ++at) {
        if (old[at].pins != 0) entries[find(old[at].memory)] = old[at];
      }
      delete[] old;
      return true;
    }

    std::atomic<bool> is_locked;
    std::atomic<uint32_t> used;
    uint32_t mask;
    Entry* entries;  // never freed, since tensors still die while the process ends
  };

  DLX_INLINE static uint64_t hash_of(Memory memory) noexcept {
    return reinterpret_cast<uintptr_t>(memory.context) * uint64_t{0x9E37'79B9'7F4A'7C15};
  }
  DLX_INLINE static Shard& shard_of(Memory memory) noexcept {
    return shards_[hash_of(memory) >> 58];
  }

  static inline Shard shards_[64];
};

}  // namespace torch_dlpack_ext
