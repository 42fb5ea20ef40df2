// Keeps a CPU storage's present memory allocated, also if resize_() gives the storage other memory.
#pragma once

#include "../internals.h"

#include <atomic>
#include <cstddef>
#include <utility>

#include "pin_table.h"

namespace torch_dlpack_ext {

// The storage's deleter is swapped for a guard, which calls it at once unless the memory is pinned.
// The deleter's context stays as it is, since _lazy_clone needs it to equal the data pointer.
class Pin {
 public:
  // Both need the GIL. The second lets memory with that deleter be pinned.
  static void initialize();
  static void allow(c10::DeleterFnPtr deleter) noexcept;

  Pin() noexcept = default;

  // Pins nothing where the deleter must stay because its owner recognises the memory by it, as on
  // every device. Needs the GIL.
  DLX_INLINE explicit Pin(c10::StorageImpl& storage) {
    const c10::DataPtr& memory = memory_of(storage);
    if (memory.get_deleter() == guard<kCpuSlot>) {
      memory_ = {memory.get_context(), deleters_[kCpuSlot]};
    } else if (memory.device().is_cpu()) {
      memory_ = install_guard(storage);
    }
    if (memory_.context != nullptr) PinTable::pin(memory_);
  }
  Pin(const Pin&) = delete;
  Pin& operator=(const Pin&) = delete;

  // Call it once, on any thread. It frees the memory if the storage has let go of it.
  DLX_INLINE void release() const noexcept {
    if (memory_.context != nullptr) PinTable::unpin(memory_);
  }

 private:
  static constexpr size_t kSlots = 32;
  static constexpr size_t kCpuSlot = 0;

  // Torch calls it on any thread, with or without the GIL.
  template <size_t kSlot>
  static void guard(void* context) {
    PinTable::free_when_unpinned({context, deleters_[kSlot]});
  }

  template <size_t... kEach>
  static c10::DeleterFnPtr guard_in(size_t slot, std::index_sequence<kEach...> /*slots*/) noexcept {
    static constexpr c10::DeleterFnPtr kGuards[] = {guard<kEach>...};
    return kGuards[slot];
  }

  DLX_NOINLINE static Memory install_guard(c10::StorageImpl& storage);

  // The deleter behind each guard. A slot is filled before its guard is handed out, and only once.
  static inline std::atomic<c10::DeleterFnPtr> deleters_[kSlots];
  Memory memory_;
};

}  // namespace torch_dlpack_ext
