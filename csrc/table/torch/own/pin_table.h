// Counts the pins on each piece of memory, and puts off its free until the last one is gone.
// Free of torch and Python, and of locks.
#pragma once

#include <atomic>
#include <cstdint>

#include <dlx/core/config.h>

namespace torch_dlpack_ext {

// Memory is known by the call that frees it: deleter(context).
struct Memory {
  void* context = nullptr;
  void (*deleter)(void*) = nullptr;
};

// The entries form trees, and the hash of a context is a path from a root. Memory takes the first
// entry on its path that is idle or its own. Entries never move and are never freed, so there are
// about as many as there ever were pinned pieces of memory at one time.
class alignas(64) PinEntry {
 public:
  // Only one thread at a time may pin, which the GIL sees to. Throws std::bad_alloc.
  DLX_INLINE static PinEntry& pin(Memory memory) {
    uint64_t path = path_of(memory);
    PinEntry* const root = root_of(path);
    for (PinEntry* entry = root;; path >>= 2) {
      const uint32_t pins = entry->pins_.load(std::memory_order_relaxed);
      if (DLX_UNLIKELY(!entry->is_for(memory))) {
        if (entry->state_.load(std::memory_order_acquire) != pins * kUnpin) {
          std::atomic<PinEntry*>& child = entry->child_on(path);
          if (child.load(std::memory_order_relaxed) == nullptr) child.store(new PinEntry());
          entry = child.load(std::memory_order_relaxed);
          continue;
        }
        entry->context_.store(memory.context, std::memory_order_release);
        entry->deleter_.store(memory.deleter, std::memory_order_release);
      }
      if (DLX_UNLIKELY(entry != root)) root->pins_below_.fetch_add(1, std::memory_order_relaxed);
      entry->pins_.store(pins + 1, std::memory_order_release);
      return *entry;
    }
  }

  // On any thread. The last pin makes the calls that were put off.
  DLX_INLINE void unpin() noexcept {
    // While this pin lasts, the entry stays with its memory.
    PinEntry* const root = DLX_UNLIKELY(!is_root()) ? root_of(path_of({context_.load()})) : nullptr;
    const uint64_t state = state_.fetch_add(kUnpin, std::memory_order_acq_rel) + kUnpin;
    if (DLX_UNLIKELY(root != nullptr)) root->pins_below_.fetch_sub(1, std::memory_order_release);
    if (DLX_UNLIKELY(state % kUnpin != 0)) catch_up(state);
  }

  // On any thread.
  DLX_INLINE static void free_when_unpinned(Memory memory) {
    uint64_t path = path_of(memory);
    PinEntry* const root = root_of(path);
    for (PinEntry* entry = root; entry != nullptr; path >>= 2) {
      if (entry->is_for(memory) && entry->put_off(memory)) return;
      // A tree that was once crowded would otherwise slow every later free.
      if (root->pins_below_.load(std::memory_order_acquire) == 0) break;
      entry = entry->child_on(path).load(std::memory_order_acquire);
    }
    memory.deleter(memory.context);
  }

 private:
  static constexpr uint64_t kUnpin = uint64_t{1} << 32;
  static constexpr int kRootShift = 54;

  DLX_INLINE static PinEntry* root_of(uint64_t path) noexcept {
    static PinEntry entries[uint64_t{1} << (64 - kRootShift)];
    return entries + (path >> kRootShift);
  }

  DLX_INLINE bool is_root() const noexcept {
    const auto first = reinterpret_cast<uintptr_t>(root_of(0));
    return reinterpret_cast<uintptr_t>(this) - first < sizeof(PinEntry) << (64 - kRootShift);
  }

  // The low bits of a product are poor, so they get the high ones too.
  DLX_INLINE static uint64_t path_of(Memory memory) noexcept {
    const uint64_t hash =
        reinterpret_cast<uintptr_t>(memory.context) * uint64_t{0x9E37'79B9'7F4A'7C15};
    return hash ^ hash >> 32;
  }

  DLX_INLINE std::atomic<PinEntry*>& child_on(uint64_t path) noexcept {
    return children_[path % 4];
  }

  // A thread that finds other memory here may free its own, so it must see the earlier pins end.
  DLX_INLINE bool is_for(Memory memory) const noexcept {
    return context_.load(std::memory_order_acquire) == memory.context &&
           deleter_.load(std::memory_order_acquire) == memory.deleter;
  }

  // False if it has no pins. An entry goes to other memory only then, so the memory is read last.
  DLX_INLINE bool put_off(Memory memory) noexcept {
    uint64_t state = state_.load(std::memory_order_acquire);
    while (state / kUnpin != pins_.load(std::memory_order_acquire) && is_for(memory)) {
      if (state_.compare_exchange_weak(state, state + 1)) return true;
    }
    return false;
  }

  // If the exchange fails, the memory has been pinned again, and that pin's end comes here too.
  DLX_COLD void catch_up(uint64_t state) noexcept {
    const Memory memory{context_.load(), deleter_.load()};
    uint64_t frees = state % kUnpin;
    if (state / kUnpin != pins_.load() || !state_.compare_exchange_strong(state, state - frees))
      return;
    // Another entry on the path may have pins on it too.
    while (frees-- != 0) free_when_unpinned(memory);
  }

  std::atomic<void*> context_{nullptr};
  std::atomic<void (*)(void*)> deleter_{nullptr};
  std::atomic<uint32_t> pins_{0};        // all that were ever made
  std::atomic<uint32_t> pins_below_{0};  // for a root: those that are live in the rest of its tree
  // The pins that have ended, times kUnpin, plus the frees that were put off. There may be several,
  // since the slices of one storage share a context, and each frees it.
  std::atomic<uint64_t> state_{0};
  std::atomic<PinEntry*> children_[4] = {};
};

}  // namespace torch_dlpack_ext
