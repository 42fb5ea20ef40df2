// Copy-on-write tensors on CPU memory that must not be written.
#pragma once

#include "../internals.h"

#include <c10/core/CPUAllocator.h>

#include <mutex>

#include <dlx/core/device.h>

#include "imported_storage.h"

namespace torch_dlpack_ext {

// On a device, a late copy would be outside the order of the streams and of a captured graph.
inline bool can_copy_on_write(DLDevice device) noexcept {
  return compat::kHasMaterializers && dlx::is_host(device.device_type);
}

// The producer's memory outlives the copy, since another thread may still be reading it.
class ReadOnlyStorage final : public ImportedStorage {
 public:
  // With no context, torch refuses a lazy clone, as it does for any import.
  ReadOnlyStorage(int64_t bytes, void* data)
      : ImportedStorage(bytes, c10::DataPtr(data, c10::kCPU)), original_(data) {
    compat::set_materializer(*this, copy_once);
  }

 private:
  // Torch calls it before it hands out a writable pointer, and again the next time if it throws.
  // Threads may race for it, because some operators that only read ask for such a pointer.
  static void copy_once(c10::StorageImpl* storage) {
    auto& self = *static_cast<ReadOnlyStorage*>(storage);
    const std::scoped_lock locked(self.copying_);
    if (self.data() != self.original_) return;
    // A lazy clone of the copy needs the allocator for a copy of its own.
    self.set_allocator(c10::GetDefaultCPUAllocator());
    self.set_data_ptr_noswap(self.allocator()->clone(self.data(), self.nbytes()));
  }

  const void* original_;
  std::mutex copying_;
};

}  // namespace torch_dlpack_ext
