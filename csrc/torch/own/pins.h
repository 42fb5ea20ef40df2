// Keeping host memory allocated after its storage has let go of it.
// See "Ownership" in docs/architecture.md.
#pragma once

#include "../compat.h"

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "../address_set.h"

namespace torch_dlpack_ext {

// The context of an allocation's deleter, rounded down to the set's grain. 0 is no pin.
using Pin = uintptr_t;

// A storage's deleter is swapped for a guard, which calls it at once unless the memory is pinned.
// The context stays as it is, since _lazy_clone needs it to equal the data pointer.
class Pins {
 public:
  // Needs the GIL.
  static void initialize();

  // The guard that stands for `deleter` from now on; NULL where no guard is left.
  // This and prepare() need the GIL, or its stand-in.
  static c10::DeleterFnPtr guard_for(c10::DeleterFnPtr deleter) noexcept;

  // Gives the storage a guard, and returns the pin for its present memory. That is 0 where the
  // deleter must stay because its owner recognises the memory by it, as on every device.
  DLX_INLINE static Pin prepare(c10::StorageImpl& storage) {
    c10::DataPtr& memory = storage._mutable_data_ptr_no_checks();
    if (DLX_UNLIKELY(memory.get_deleter() != guard<kCpuSlot>)) {
      return memory.device().is_cpu() ? install_guard(memory, storage.allocator()) : 0;
    }
    return pin_of(memory.get_context());
  }

  // Calls the deleter now, or when the context is no longer pinned. On any thread.
  DLX_INLINE static void free_when_unpinned(void* context, c10::DeleterFnPtr deleter) {
    if (DLX_UNLIKELY(is_pinned(pin_of(context)))) return put_off(context, deleter);
    deleter(context);
  }

  // A pin starts in one of a few cells, where setting and clearing it is one store. One that lasts
  // moves to a set: add() it before its cell is used again. These need the GIL, or its stand-in.
  static constexpr size_t kCells = 16;
  DLX_INLINE static void set_cell(size_t cell, Pin pin) noexcept {
    cells_[cell].store(pin, std::memory_order_release);
  }
  // False where it was in the set already, which does not count.
  static bool add(Pin pin) { return lasting_.insert_serially(pin); }
  static void remove(Pin pin) noexcept { lasting_.erase_serially(pin); }

  // Call this once a pin is gone, on any thread. It frees the memory if its storage has let go.
  DLX_INLINE static void settle(Pin pin) noexcept {
    if (DLX_UNLIKELY(put_off_count_.load() != 0)) free_put_off(pin);
  }

  // The same for every pin. It catches a free that was put off just as its pin was removed.
  static void settle_all();

  // Whether torch's CPU allocator made the memory. Needs the GIL.
  static bool is_from_cpu_allocator(const c10::DataPtr& memory) noexcept;

 private:
  static constexpr size_t kSlots = 32;
  static constexpr size_t kCpuSlot = 0;

  DLX_INLINE static Pin pin_of(void* context) noexcept {
    return reinterpret_cast<uintptr_t>(context) & ~(AddressSet::kGrain - 1);
  }

  // The cells are read first, so a pin that is moving to the set is not missed.
  DLX_INLINE static bool is_pinned(Pin pin) noexcept {
    for (const std::atomic<Pin>& cell : cells_) {
      if (DLX_UNLIKELY(cell.load(std::memory_order_acquire) == pin)) return pin != 0;
    }
    return lasting_.contains(pin);
  }

  // Torch calls it on any thread, with or without the GIL.
  template <size_t kSlot>
  static void guard(void* context) {
    free_when_unpinned(context, deleters_[kSlot]);
  }

  template <size_t... kEach>
  static constexpr std::array<c10::DeleterFnPtr, kSlots> list_guards(
      std::index_sequence<kEach...> /*slots*/) {
    return {guard<kEach>...};
  }
  static c10::DeleterFnPtr guard_in(size_t slot) noexcept;

  DLX_NOINLINE static Pin install_guard(c10::DataPtr& memory, const c10::Allocator* allocator);
  DLX_COLD static void put_off(void* context, c10::DeleterFnPtr deleter) noexcept;
  DLX_NOINLINE static void free_put_off(Pin pin) noexcept;

  alignas(64) static inline std::atomic<Pin> cells_[kCells];
  static inline AddressSet lasting_;
  // The deleter behind each guard. A slot is filled before its guard is handed out, and only once.
  static inline c10::DeleterFnPtr deleters_[kSlots];
  static inline std::atomic<size_t> put_off_count_{0};
};

}  // namespace torch_dlpack_ext
