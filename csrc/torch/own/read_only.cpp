#include "read_only.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/COW.h>
#include <c10/core/impl/COWDeleter.h>

#include <atomic>
#include <list>
#include <map>
#include <mutex>
#include <utility>

#include "../aten_path.h"
#include "../describe.h"
#include "../errors.h"
#include "../new_tensor.h"
#include "../ownership_lock.h"

namespace torch_dlpack_ext {

// How many storages share copy-on-write memory. Torch has no accessor for it.
std::atomic<int64_t>& sharers_of(c10::impl::cow::COWDeleterContext& context);

template <auto kMember>
struct SharersAccess {
  friend std::atomic<int64_t>& sharers_of(c10::impl::cow::COWDeleterContext& context) {
    return context.*kMember;
  }
};
template struct SharersAccess<&c10::impl::cow::COWDeleterContext::refcount_>;

namespace {

// Torch copies on whichever device is current and, on CUDA, outside the current stream's order.
class DeviceCopier final : public c10::Allocator {
 public:
  // Never freed, since storages keep a plain pointer to their allocator.
  static c10::Allocator* of(c10::Device device) {
    static auto& known = *new std::map<std::pair<c10::DeviceType, c10::DeviceIndex>, DeviceCopier>;
    c10::Allocator* allocator = aten::empty({0}, c10::kByte, device).storage().allocator();
    const GilStandIn locked;
    return &known.try_emplace({device.type(), device.index()}, *allocator, device).first->second;
  }

  DeviceCopier(c10::Allocator& allocator, c10::Device device)
      : allocator_(allocator), device_(device) {}

  c10::DataPtr allocate(size_t bytes) override {
    const c10::DeviceGuard on_device(device_);
    return allocator_.allocate(bytes);
  }

  c10::DeleterFnPtr raw_deleter() const override { return allocator_.raw_deleter(); }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    const c10::DeviceGuard on_device(device_);
    if (!device_.is_cuda()) return allocator_.copy_data(target, source, bytes);
    const aten::PlainDispatch plain;
    bytes_at(target, bytes).copy_(bytes_at(const_cast<void*>(source), bytes));
  }

 private:
  at::Tensor bytes_at(void* data, size_t bytes) const {
    auto size = static_cast<int64_t>(bytes);
    auto storage = c10::make_intrusive<c10::StorageImpl>(c10::StorageImpl::use_byte_size_t(), size,
                                                         c10::DataPtr(data, device_),
                                                         /*allocator=*/nullptr,
                                                         /*resizable=*/false);
    return tensor_on(std::move(storage), {data, {}, 1, {}, &size, nullptr, 0}, c10::kByte);
  }

  c10::Allocator& allocator_;
  c10::Device device_;
};

// Torch takes no lock to make the copy, so each thread that races for it gives up the same share.
// Where we cannot add a lock, spare shares keep such a thread from taking the keeper's.
constexpr int64_t kSpareShares = TORCH_HAS_MATERIALIZERS ? 0 : int64_t{1} << 32;

// Torch lets the last sharer of copy-on-write memory write to it in place. `share` is never
// written, and outlives the other sharers, so none of them is ever the last.
struct Keeper {
  StoragePtr original;
  StoragePtr share;

  // A keeper dies only when nothing else shares the memory.
  ~Keeper() {
    if (std::atomic<int64_t>* count = kSpareShares != 0 ? sharers() : nullptr) count->store(1);
  }

  std::atomic<int64_t>* sharers() const {
    if (!share || !is_copy_on_write(*share)) return nullptr;
    void* context = share->_mutable_data_ptr_no_checks().get_context();
#if TORCH_AT_LEAST(2, 16)
    context = static_cast<c10::impl::cow::COWReference*>(context)->ctx;
#endif
    return &sharers_of(*static_cast<c10::impl::cow::COWDeleterContext*>(context));
  }

  bool is_shared() const {
    const std::atomic<int64_t>* count = sharers();
    return count != nullptr && count->load() > 1 + kSpareShares;
  }
};

// The keepers that lazy clones need after the imported storage has died. Under the OwnershipLock.
std::list<Keeper>& orphaned_keepers() {
  static auto& keepers = *new std::list<Keeper>;
  return keepers;
}

class ReadOnlyStorage final : public c10::StorageImpl {
 public:
  // The context equals the data, as a lazy clone demands, and owns nothing.
  ReadOnlyStorage(StoragePtr original, void* data, c10::Allocator* allocator)
      : StorageImpl(use_byte_size_t(), original->sym_nbytes(),
                    c10::DataPtr(data, data, nullptr, original->device()), allocator,
                    /*resizable=*/false) {
    keeper_.emplace_back().original = std::move(original);
  }
  ~ReadOnlyStorage() override { retire(); }

  Keeper& keeper() noexcept { return keeper_.front(); }

  // Called in place of the destructor while weak references remain.
  void release_resources() override { retire(); }

  // Call it once the storage is copy-on-write. Even some operations that only read make the copy.
  void guard_against_races() {
#if TORCH_HAS_MATERIALIZERS
    clear_materializer();
    set_materializer(copy_once);
#else
    if (std::atomic<int64_t>* count = keeper().sharers()) *count += kSpareShares;
#endif
  }

 private:
#if TORCH_HAS_MATERIALIZERS
  static void copy_once(c10::StorageImpl* storage) {
    std::unique_lock<std::mutex> locked;
    // Torch may have moved this function into another storage, with the memory.
    if (&typeid(*storage) == &typeid(ReadOnlyStorage)) {
      locked = std::unique_lock(static_cast<ReadOnlyStorage*>(storage)->copying_);
    }
    if (is_copy_on_write(*storage)) c10::impl::cow::materialize_cow(storage);
  }

  std::mutex copying_;
#endif

  void retire() noexcept {
    StorageImpl::release_resources();  // from torch 2.16, a written storage may still have a share
    if (keeper_.empty() || !keeper().is_shared()) return keeper_.clear();
    const OwnershipLock locked;
    orphaned_keepers().splice(orphaned_keepers().end(), keeper_);
  }

  // One element, in a node that can be handed on without an allocation.
  std::list<Keeper> keeper_;
};

}  // namespace

void make_copy_on_write(const at::Tensor& tensor) {
  release_unshared_originals();
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  auto original = StoragePtr::reclaim_copy(storage_of(impl));
  const c10::Device device = original->device();
  if (c10::GetStorageImplCreate(device.type()) != nullptr) {
    refuse("the data is read-only, and torch has no copy-on-write on ", device.str(),
           "; call from_dlpack with copy=True, or with copy=False to share it");
  }
  void* data = const_cast<void*>(original->data());
  auto storage = c10::make_intrusive<ReadOnlyStorage>(
      std::move(original), data,
      device.is_cpu() ? c10::GetDefaultCPUAllocator() : DeviceCopier::of(device));
  StoragePtr& share = storage->keeper().share;
  share = c10::impl::cow::lazy_clone_storage(*storage);
  if (!share) {
    refuse("the data is read-only, and the allocator of ", device.str(), " has no copy-on-write",
           "; call from_dlpack with copy=True, or with copy=False to share it");
  }
  if (c10::impl::cow::is_cow_data_ptr(storage->data_ptr())) {
    // The compiler cannot check what a context points at, so the self-test fails here instead.
    if (storage->keeper().sharers()->load() != 2) {
      refuse("this torch's copy-on-write is unknown to us; upgrade torch_dlpack_ext");
    }
    storage->guard_against_races();
  } else {
    // Torch has chosen to copy at once, which it may do on a device with streams.
    storage->set_data_ptr_noswap(std::move(share->mutable_data_ptr()));
  }
  impl.set_storage_keep_dtype(c10::Storage(StoragePtr(std::move(storage))));
}

c10::StorageImpl* read_only_original(c10::StorageImpl& storage) noexcept {
  if (&typeid(storage) != &typeid(ReadOnlyStorage)) return nullptr;
  c10::StorageImpl* original = static_cast<ReadOnlyStorage&>(storage).keeper().original.get();
  const bool is_written =
      storage._mutable_data_ptr_no_checks().get() != original->_mutable_data_ptr_no_checks().get();
  return is_written ? nullptr : original;
}

void release_unshared_originals() {
  std::list<Keeper> unshared;  // declared first, so that it is freed outside the lock
  std::list<Keeper>& keepers = orphaned_keepers();
  const OwnershipLock locked;
  for (auto next = keepers.begin(); next != keepers.end();) {
    const auto keeper = next++;
    if (!keeper->is_shared()) unshared.splice(unshared.end(), keepers, keeper);
  }
}

}  // namespace torch_dlpack_ext
