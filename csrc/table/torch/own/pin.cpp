#include "pin.h"

#include <ATen/MapAllocator.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/RefcountedDeleter.h>

namespace torch_dlpack_ext {
namespace {

// Torch recognises mapped memory by its deleter, so there the context is swapped. This one tells
// what the real one would, and its destructor is the guard.
class GuardedMapping final : public at::MapAllocator {
 public:
  // With a size of 0, the base class maps no memory of its own.
  GuardedMapping(MapAllocator& real, c10::DeleterFnPtr deleter)
      : MapAllocator(real.filename(), 0, 0), real_(real), deleter_(deleter) {
    // Older versions of torch have no accessor for the flags.
    flags_ = real.*&GuardedMapping::flags_;
    size_ = real.size();
#ifndef _WIN32
    fd_ = real.fd();
#endif
    closed_ = true;
  }
  ~GuardedMapping() override {
    // Otherwise the base's destructor would report a free to the profiler.
    size_ = 0;
    PinEntry::free_when_unpinned({&real_, deleter_});
  }

  void* data() const override { return real_.data(); }
  void close() override { real_.close(); }

  // Returns the real context.
  static void* install(c10::DataPtr& memory, MapAllocator& present) {
    if (typeid(present) == typeid(GuardedMapping)) {
      return &static_cast<GuardedMapping&>(present).real_;
    }
    MapAllocator* guarded = new GuardedMapping(present, memory.get_deleter());
    auto&& context = memory.move_context();
    void* real = context.release();
    context.reset(guarded);
    return real;
  }

 private:
  MapAllocator& real_;
  c10::DeleterFnPtr deleter_;
};

}  // namespace

void Pin::initialize() {
  allow(c10::GetDefaultCPUAllocator()->raw_deleter());  // the first takes kCpuSlot
  allow(find_blob_deleter());
  allow(find_slice_deleter());
}

void Pin::allow(c10::DeleterFnPtr deleter) noexcept {
  for (auto& slot : deleters_) {
    c10::DeleterFnPtr known = nullptr;
    if (slot.compare_exchange_strong(known, deleter) || known == deleter) return;
  }
}

Memory Pin::install_guard(c10::StorageImpl& storage) {
  c10::DataPtr& memory = memory_of(storage);
  const c10::DeleterFnPtr deleter = memory.get_deleter();
  const auto guard_if_allowed = [&]() -> Memory {
    for (size_t slot = 0; slot < kSlots && deleters_[slot] != nullptr; ++slot) {
      const c10::DeleterFnPtr guard = guard_in(slot, std::make_index_sequence<kSlots>());
      if (deleter == guard || memory.compare_exchange_deleter(deleters_[slot], guard)) {
        return {memory.get_context(), deleters_[slot]};
      }
    }
    return {};
  };
  if (const Memory known = guard_if_allowed(); known.deleter != nullptr) return known;
  if (at::MapAllocator* mapping = at::MapAllocator::fromDataPtr(memory)) {
    return {GuardedMapping::install(memory, *mapping), deleter};
  }
  // An extension may know its own buffers by their deleter, as torch knows a packed matrix of
  // fbgemm's. Such memory has no allocator, or one that did not make it.
  const c10::Allocator* allocator = storage.allocator();
  if (allocator == nullptr ||
      (allocator->raw_deleter() != nullptr && allocator->raw_deleter() != deleter) ||
      deleter == c10::detail::deleteNothing || is_lazy_clone(storage) ||
      deleter == c10::refcounted_deleter ||
      at::RefcountedMapAllocator::fromDataPtr(memory) != nullptr) {
    return {};
  }
  allow(deleter);
  return guard_if_allowed();
}

}  // namespace torch_dlpack_ext
