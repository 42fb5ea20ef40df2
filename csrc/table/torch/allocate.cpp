#include "allocate.h"

#include <ATen/Context.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/safe_numerics.h>

#include <atomic>

#include "aten_path.h"
#include "devices.h"
#include "dtypes.h"
#include "errors.h"
#include "own/allocation.h"

namespace torch_dlpack_ext {
namespace {

DLX_INLINE StoragePtr storage_from(c10::Allocator* allocator, int64_t bytes) {
  return c10::make_intrusive<c10::StorageImpl>(c10::StorageImpl::use_byte_size_t(), bytes,
                                               allocator->allocate(static_cast<size_t>(bytes)),
                                               allocator, /*resizable=*/true);
}

// Learnt from a first empty tensor, which also starts CUDA: the caching allocator's own header
// needs the toolkit. Torch does not let it be replaced once it has been used.
c10::Allocator* gpu_allocator(c10::Device device) {
  static std::atomic<c10::Allocator*> known{nullptr};
  if (known.load() == nullptr) known = aten::empty({0}, c10::kByte, device).storage().allocator();
  return known.load();
}

// Whether torch.empty fills its result, as it does in deterministic mode.
DLX_INLINE bool fills_new_memory() {
  static const at::Context& context = at::globalContext();
  return DLX_UNLIKELY(context.deterministicAlgorithms()) &&
         context.deterministicFillUninitializedMemory();
}

StoragePtr storage_of_empty(c10::IntArrayRef shape, c10::ScalarType dtype, c10::Device device,
                            bool pinned) {
  const at::Tensor tensor = aten::empty(shape, dtype, device, pinned);
  return StoragePtr::reclaim_copy(tensor.storage().unsafeGetStorageImpl());
}

StoragePtr any_storage(const dlx::View& wanted, c10::ScalarType dtype) {
  const DLDeviceType type = wanted.device().device_type;
  if (type == kDLCUDAManaged) refuse("torch has no allocator for cuda_managed; ask for cuda");
  if (type == dlx::kTpuHost) refuse("torch has no allocator for tpu_host; ask for cpu");
  const c10::IntArrayRef shape(wanted.shape().data(), wanted.shape().size());
  if (!dlx::is_host(type) || type == kDLCPU) {
    return allocate_storage(shape, dtype, Devices::to_torch(wanted.device()));
  }
  // Pinned memory needs the GPU that it is pinned for.
  Devices::to_torch({type == kDLCUDAHost ? kDLCUDA : kDLROCM, 0});
  return storage_of_empty(shape, dtype, c10::kCPU, /*pinned=*/true);
}

DLX_NOINLINE Allocation allocate_anywhere(const dlx::View& wanted, c10::ScalarType dtype) {
  const StoragePtr storage = any_storage(wanted, dtype);
  return {std::move(storage->mutable_data_ptr()), storage->allocator(), wanted.byte_count()};
}

}  // namespace

StoragePtr allocate_storage(c10::IntArrayRef shape, c10::ScalarType dtype, c10::Device device) {
  auto bytes = static_cast<int64_t>(c10::elementSize(dtype));
  bool fits = true;
  for (const int64_t size : shape) fits &= !c10::mul_overflows(bytes, size, &bytes);
  if (!fits || !Devices::is_tuned(device.type()) || fills_new_memory()) {
    return storage_of_empty(shape, dtype, device, /*pinned=*/false);
  }
  if (device.is_cpu()) return storage_from(c10::GetCPUAllocator(), bytes);
  c10::Allocator* allocator = gpu_allocator(device);
  const c10::DeviceGuard on_device(device);
  return storage_from(allocator, bytes);
}

dlx::Tensor allocate(const DLTensor& prototype) {
  const int64_t bytes = dlx::View(prototype).byte_count();
  const c10::ScalarType dtype = DTypes::to_torch(prototype.dtype, 0);
  try {
    if (prototype.device.device_type != kDLCPU || !Devices::is_tuned(c10::kCPU) ||
        fills_new_memory()) {
      return Allocation::publish(allocate_anywhere(dlx::View(prototype), dtype), prototype);
    }
    c10::Allocator* allocator = c10::GetCPUAllocator();
    return Allocation::publish({allocator->allocate(bytes), allocator, bytes}, prototype);
  } catch (...) {
    rethrow_as(dlx::ErrorKind::kRuntime, "allocate the tensor");
  }
}

}  // namespace torch_dlpack_ext
