#include "pins.h"

#include <ATen/MapAllocator.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/RefcountedDeleter.h>
#include <c10/core/impl/COW.h>

#include <map>
#include <new>
#include <vector>

#include <dlx/python/object.h>

#include "../ownership_lock.h"

namespace torch_dlpack_ext {
namespace {

struct PutOffFree {
  void* context;
  c10::DeleterFnPtr deleter;
};

// Under the OwnershipLock. Slices of one storage share a context, so a pin may have several.
// It is never destroyed, because tensors are still freed while the process ends.
std::multimap<Pin, PutOffFree>* put_off_frees = nullptr;

// The deleter of a storage's slice, which torch.load(mmap=True) makes. Torch does not name it.
c10::DeleterFnPtr find_slice_deleter() {
  using dlx::python::checked;
  const auto torch = checked(PyImport_ImportModule("torch"));
  const auto whole = checked(PyObject_CallMethod(torch.get(), "UntypedStorage", "i", 1));
  const auto part = checked(PySequence_GetSlice(whole.get(), 0, 1));
  const auto address = checked(PyObject_GetAttrString(part.get(), "_cdata"));
  auto* storage = static_cast<c10::StorageImpl*>(PyLong_AsVoidPtr(address.get()));
  if (storage == nullptr) throw dlx::python::PythonError();
  return storage->data_ptr().get_deleter();
}

// The deleter of from_blob(), and so of frombuffer(), from_numpy() and torch's from_dlpack().
c10::DeleterFnPtr find_blob_deleter() {
  return c10::InefficientStdFunctionContext::makeDataPtr(
             nullptr, [](void* /*data*/) {}, c10::kCPU)
      .get_deleter();
}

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
    Pins::free_when_unpinned(&real_, deleter_);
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

void Pins::initialize() {
  const c10::DeleterFnPtr slice = find_slice_deleter();
  const GilStandIn locked;
  if (put_off_frees != nullptr) return;
  put_off_frees = new std::multimap<Pin, PutOffFree>;
  OwnershipLock::guard_forks();
  deleters_[kCpuSlot] = c10::GetDefaultCPUAllocator()->raw_deleter();
  guard_for(find_blob_deleter());
  guard_for(slice);
}

c10::DeleterFnPtr Pins::guard_in(size_t slot) noexcept {
  static constexpr auto kGuards = list_guards(std::make_index_sequence<kSlots>());
  return kGuards[slot];
}

c10::DeleterFnPtr Pins::guard_for(c10::DeleterFnPtr deleter) noexcept {
  for (size_t slot = 0; slot < kSlots; ++slot) {
    if (deleters_[slot] == nullptr) deleters_[slot] = deleter;
    if (deleters_[slot] == deleter) return guard_in(slot);
  }
  return nullptr;
}

bool Pins::is_from_cpu_allocator(const c10::DataPtr& memory) noexcept {
  const c10::DeleterFnPtr own = c10::GetCPUAllocator()->raw_deleter();
  const GilStandIn locked;
  return own != nullptr && (memory.get_deleter() == own || memory.get_deleter() == guard_for(own));
}

Pin Pins::install_guard(c10::DataPtr& memory, const c10::Allocator* allocator) {
  const c10::DeleterFnPtr deleter = memory.get_deleter();
  const auto swap_for = [&](c10::DeleterFnPtr replacement) {
    const bool swapped =
        replacement != nullptr && memory.compare_exchange_deleter(deleter, replacement);
    return swapped ? pin_of(memory.get_context()) : 0;
  };
  for (size_t slot = 0; slot < kSlots && deleters_[slot] != nullptr; ++slot) {
    if (deleter == deleters_[slot]) return swap_for(guard_in(slot));
    if (deleter == guard_in(slot)) return pin_of(memory.get_context());
  }
  // A storage that does not own its memory frees nothing when it moves.
  if (deleter == c10::detail::deleteNothing) return pin_of(memory.get());
  if (at::MapAllocator* mapping = at::MapAllocator::fromDataPtr(memory)) {
    return pin_of(GuardedMapping::install(memory, *mapping));
  }
  // An extension may know its own buffers by their deleter. Without an allocator they cannot grow.
  if (allocator == nullptr || c10::impl::cow::is_cow_data_ptr(memory) ||
      deleter == c10::refcounted_deleter ||
      at::RefcountedMapAllocator::fromDataPtr(memory) != nullptr) {
    return 0;
  }
  return swap_for(guard_for(deleter));
}

void Pins::put_off(void* context, c10::DeleterFnPtr deleter) noexcept {
  const Pin pin = pin_of(context);
  try {
    const OwnershipLock locked;
    put_off_frees->emplace(pin, PutOffFree{context, deleter});
    ++put_off_count_;
  } catch (const std::bad_alloc&) {
    return;  // With no room for the record, the memory can only stay allocated.
  }
  // The pin may have gone since the guard saw it.
  free_put_off(pin);
}

void Pins::free_put_off(Pin pin) noexcept {
  for (;;) {
    PutOffFree due{};
    {
      const OwnershipLock locked;
      const auto found = put_off_frees->find(pin);
      if (found == put_off_frees->end() || is_pinned(pin)) return;
      due = found->second;
      put_off_frees->erase(found);
      --put_off_count_;
    }
    due.deleter(due.context);
  }
}

void Pins::settle_all() {
  std::vector<Pin> pins;
  {
    const OwnershipLock locked;
    for (const auto& entry : *put_off_frees) pins.push_back(entry.first);
  }
  for (const Pin pin : pins) free_put_off(pin);
}

}  // namespace torch_dlpack_ext
