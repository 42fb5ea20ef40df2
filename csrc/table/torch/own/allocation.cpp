#include "allocation.h"

#include <mutex>
#include <unordered_map>

#include <dlx/python/lifetime.h>

#include "imported_storage.h"

namespace torch_dlpack_ext {
namespace {

// The live GPU allocations, by address. Consumers hand a tensor back inside a struct of their own,
// so the address is all that leads to ours. Never destroyed, as tensors die while the process ends.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization): an empty map, made at loading
auto& gpu_allocations = *new std::unordered_map<const void*, Allocation*>;
std::mutex gpu_allocations_lock;

Allocation* gpu_allocation_at(const void* data) {
  const auto found = gpu_allocations.find(data);
  return found != gpu_allocations.end() ? found->second : nullptr;
}

// Torch asks a storage's allocator whether _lazy_clone may take the memory over. Lent memory must
// go back to its lender, so this one says no, as torch does for any import.
struct Unshareable final : c10::Allocator {
  bool is_simple_data_ptr(const c10::DataPtr& /*memory*/) const override { return false; }
  c10::DataPtr allocate(size_t /*bytes*/) override { refuse_more(); }
  void copy_data(void* /*to*/, const void* /*from*/, size_t /*bytes*/) const override {
    refuse_more();
  }
  [[noreturn]] static void refuse_more() {
    TORCH_CHECK(false, "an imported storage cannot allocate; clone() the tensor first");
  }
} unshareable;

}  // namespace

// It gives the memory back before the consumer's deleter runs, since a kernel may use it again.
class Allocation::Borrower final : public ImportedStorage {
 public:
  explicit Borrower(Allocation& lender)
      : ImportedStorage(lender.bytes_, std::move(lender.memory_)), lender_at_(lender.listed_at_) {
    lender.borrower_ = this;
    set_allocator(&unshareable);
  }
  ~Borrower() override { give_back(); }

  void release_resources() override {
    give_back();
    ImportedStorage::release_resources();
  }

 private:
  // If the allocation has died first, the memory dies with this storage.
  void give_back() noexcept {
    const std::scoped_lock locked(gpu_allocations_lock);
    Allocation* lender = gpu_allocation_at(lender_at_);
    if (lender == nullptr || lender->borrower_ != this) return;
    lender->memory_ = std::move(memory_of(*this));
    lender->borrower_ = nullptr;
  }

  const void* lender_at_;
};

dlx::Tensor Allocation::publish(Allocation allocation, const DLTensor& prototype) {
  const c10::Device device = allocation.memory_.device();
  void* data = allocation.bytes_ == 0 ? nullptr : allocation.memory_.get();
  dlx::Builder<Allocation> builder(std::move(allocation), prototype.ndim);
  builder.data(data)
      .dtype(prototype.dtype)
      .device(prototype.device.device_type == kDLCPU ? dlx::kCpu : prototype.device)
      .shape(dlx::Extents(prototype.shape, static_cast<size_t>(prototype.ndim)));
  if ((device.is_cuda() || device.is_xpu()) && data != nullptr) {
    const std::scoped_lock locked(gpu_allocations_lock);
    gpu_allocations[data] = &builder.owner();
    builder.owner().listed_at_ = data;
  }
  DLManagedTensorVersioned* managed = builder.build_unchecked().release();
  managed->deleter = delete_managed;
  return dlx::Tensor::adopt(managed);
}

void Allocation::delete_managed(DLManagedTensorVersioned* managed) noexcept {
  if (managed == nullptr) return;
  // Once the process is ending, torch's allocators may be gone, so the memory is left to it.
  if (DLX_UNLIKELY(dlx::python::ShutdownGuard::is_closing()) && !dlx::python::ShutdownGuard()) {
    return;
  }
  auto* block = static_cast<dlx::Block<Allocation>*>(managed->manager_ctx);
  if (const void* listed_at = block->owner.listed_at_) {
    const std::scoped_lock locked(gpu_allocations_lock);
    // Graph trees may have freed the memory, and its address may be another allocation's by now.
    if (gpu_allocation_at(listed_at) == &block->owner) gpu_allocations.erase(listed_at);
  }
  block->destroy<dlx::HeapMemory>();
}

StoragePtr Allocation::borrow(const void* data, int64_t bytes, c10::Device device) {
  const std::scoped_lock locked(gpu_allocations_lock);
  Allocation* lender = gpu_allocation_at(data);
  if (lender == nullptr || lender->borrower_ != nullptr || lender->bytes_ != bytes ||
      lender->memory_.get() != data || lender->memory_.device() != device) {
    return {};
  }
  return c10::make_intrusive<Borrower>(*lender);
}

bool Allocation::hand_over_own(DLManagedTensorVersioned& managed,
                               c10::StorageImpl& storage) noexcept {
  if (compat::has_materializer(storage)) return false;
  Allocation& own = static_cast<dlx::Block<Allocation>*>(managed.manager_ctx)->owner;
  if (own.borrower_ != &storage) {
    const void* data = own.bytes_ == 0 ? nullptr : own.memory_.get();
    if (own.borrower_ != nullptr || memory_of(storage).get() != data) return false;
    storage.set_data_ptr_noswap(std::move(own.memory_));
  }
  storage.set_allocator(own.allocator_);
  storage.set_resizable(own.allocator_ != nullptr);
  delete_managed(&managed);
  return true;
}

}  // namespace torch_dlpack_ext
