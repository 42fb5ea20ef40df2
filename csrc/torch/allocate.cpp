#include "allocate.h"

#include <ATen/Context.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>

#include <atomic>

#include "aten_path.h"
#include "devices.h"
#include "dtypes.h"
#include "errors.h"
#include "storage_hold.h"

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

DLX_NOINLINE StoragePtr any_storage(const dlx::View& wanted, c10::ScalarType dtype, int64_t bytes) {
  const DLDeviceType type = wanted.device().device_type;
  if (type == kDLCUDAManaged) refuse("torch has no allocator for cuda_managed; ask for cuda");
  const bool pinned = dlx::is_host(type) && type != kDLCPU;
  // Pinned memory needs the GPU that it is pinned for.
  if (pinned) Devices::to_torch({type == kDLCUDAHost ? kDLCUDA : kDLROCM, 0});
  const c10::Device device = Devices::to_torch(wanted.device());
  if (device.is_cuda() && Devices::is_tuned(c10::kCUDA) && !fills_new_memory()) {
    c10::Allocator* allocator = gpu_allocator(device);
    const c10::DeviceGuard on_device(device);
    return storage_from(allocator, bytes);
  }
  const c10::IntArrayRef shape(wanted.shape().data(), wanted.shape().size());
  const at::Tensor tensor = aten::empty(shape, dtype, device, pinned);
  return StoragePtr::reclaim_copy(tensor.storage().unsafeGetStorageImpl());
}

}  // namespace

dlx::Tensor allocate(const DLTensor& prototype) {
  const int64_t elements = dlx::detail::count_elements(prototype);
  const int64_t bytes = dlx::detail::count_bytes(elements, prototype.dtype, 0);
  const c10::ScalarType dtype = DTypes::to_torch(prototype.dtype, 0);
  const bool on_cpu = prototype.device.device_type == kDLCPU;
  try {
    dlx::Builder<StorageHold, BlockPool> builder(
        StorageHold(on_cpu && Devices::is_tuned(c10::kCPU) && !fills_new_memory()
                        ? storage_from(c10::GetCPUAllocator(), bytes)
                        : any_storage(dlx::View(prototype), dtype, bytes)),
        prototype.ndim);
    return builder.data(bytes == 0 ? nullptr : builder.owner().storage()->mutable_data())
        .dtype(prototype.dtype)
        .device(on_cpu ? dlx::kCpu : prototype.device)
        .shape(dlx::Extents(prototype.shape, static_cast<size_t>(prototype.ndim)))
        .build_unchecked();
  } catch (...) {
    rethrow_as(dlx::ErrorKind::kRuntime, "allocate the tensor");
  }
}

}  // namespace torch_dlpack_ext
