// What a tensor from the allocator slot owns, and how an import gets that memory.
#pragma once

#include "../internals.h"

#include <cstdint>
#include <utility>

#include <dlx/core/builder.h>

namespace torch_dlpack_ext {

class Allocation {
 public:
  Allocation(c10::DataPtr memory, c10::Allocator* allocator, int64_t bytes) noexcept
      : memory_(std::move(memory)), allocator_(allocator), bytes_(bytes) {}

  // A contiguous managed tensor that owns the allocation.
  static dlx::Tensor publish(Allocation allocation, const DLTensor& prototype);

  // record_stream works only on a storage that has torch's own deleter, and CUDA graph trees free
  // through that deleter, so only one storage may have it. This gives such a storage to the first
  // live import of a whole GPU allocation. It is an ImportedStorage, or empty for other memory.
  static StoragePtr borrow(const void* data, int64_t bytes, c10::Device device);

  // A struct that comes back as the slot made it has no other owner. Its import's storage then gets
  // the memory for good, and can grow. False, with nothing done, for any other struct.
  DLX_INLINE static bool hand_over(DLManagedTensorVersioned& managed,
                                   c10::StorageImpl& storage) noexcept {
    return managed.deleter == delete_managed && hand_over_own(managed, storage);
  }

 private:
  class Borrower;
  DLX_NOINLINE static bool hand_over_own(DLManagedTensorVersioned& managed,
                                         c10::StorageImpl& storage) noexcept;
  static void delete_managed(DLManagedTensorVersioned* managed) noexcept;

  c10::DataPtr memory_;  // empty while a storage has it
  c10::Allocator* allocator_;
  int64_t bytes_;
  const void* listed_at_ = nullptr;  // NULL unless it can be borrowed
  const Borrower* borrower_ = nullptr;
};

}  // namespace torch_dlpack_ext
