// Keeps a CPU storage's present memory allocated, also if resize_() gives the storage other memory.
#pragma once

#include "../internals.h"

#include <atomic>
#include <cstddef>
#include <mutex>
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
    if (!memory.device().is_cpu()) return;
#ifdef Py_GIL_DISABLED
    static std::mutex in_place_of_the_gil;
    const std::scoped_lock locked(in_place_of_the_gil);
#endif
    const Memory guarded = memory.get_deleter() == guard<kCpuSlot>
                               ? Memory{memory.get_context(), deleters_[kCpuSlot]}
                               : install_guard(storage);
    if (guarded.context != nullptr) entry_ = &PinEntry::pin(guarded);
  }
  Pin(const Pin&) = delete;
  Pin& operator=(const Pin&) = delete;

  // Call it once, on any thread. It frees the memory if the storage has let go of it.
  DLX_INLINE void release() const noexcept {
    if (entry_ != nullptr) entry_->unpin();
  }

 private:
  static constexpr size_t kSlots = 32;
  static constexpr size_t kCpuSlot = 0;

  // Torch calls it on any thread, with or without the GIL.
  template <size_t kSlot>
  static void guard(void* context) {
    PinEntry::free_when_unpinned({context, deleters_[kSlot]});
  }

  template <size_t... kEach>
  static c10::DeleterFnPtr guard_in(size_t slot, std::index_sequence<kEach...> /*slots*/) noexcept {
    static constexpr c10::DeleterFnPtr kGuards[] = {guard<kEach>...};
    return kGuards[slot];
  }

  DLX_NOINLINE static Memory install_guard(c10::StorageImpl& storage);

  // The deleter behind each guard. A slot is filled before its guard is handed out, and only once.
  static inline std::atomic<c10::DeleterFnPtr> deleters_[kSlots];
  PinEntry* entry_ = nullptr;
};

}  // namespace torch_dlpack_ext
