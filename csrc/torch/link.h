// The storage of a round trip that does not go back on its source's.
// See "Ownership" in docs/architecture.md.
#pragma once

#include "compat.h"

#include <c10/core/impl/COWDeleter.h>

#include <cstddef>

#include "own/storage_hold.h"

namespace torch_dlpack_ext {

// A link is a storage that cannot grow, on part or all of an export's memory, with a hold of its
// own. Each function needs the GIL.
class Links {
 public:
  static void initialize();

  static StoragePtr create(const StorageHold& hold, Claim::Role role, void* data, size_t bytes);

  // The hold inside a link; NULL for any other storage.
  DLX_INLINE static const StorageHold* hold_of(c10::StorageImpl& storage) noexcept {
    return storage._mutable_data_ptr_no_checks().cast_context<StorageHold>(deleter_);
  }

  // Whether check_memory() could refuse the storage. The tuned borrows leave those to
  // Describer::describe(), and a tuned export takes only torch's own unshared allocations.
  DLX_INLINE static bool may_dangle(c10::StorageImpl& storage) noexcept {
    const c10::DataPtr& memory = storage._mutable_data_ptr_no_checks();
    return DLX_UNLIKELY(!storage.resizable()) &&
           (memory.get_deleter() == deleter_ ||
            (!memory.device().is_cpu() && memory.get_deleter() == c10::impl::cow::cow_deleter));
  }

  // Both refuse memory that could not be pinned, and whose storage has since freed it.
  static void check_memory(const StorageHold& hold);
  static void check_memory(c10::StorageImpl& storage);

 private:
  static inline c10::DeleterFnPtr deleter_ = nullptr;
};

}  // namespace torch_dlpack_ext
