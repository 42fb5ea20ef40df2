// Torch's tensors as tvm-ffi's and back, and the stream and the allocator that a kernel gets.
#pragma once

// ATen's copy of dlpack.h may be older than tvm-ffi needs, and the first one included is in force.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include <ATen/DLConvertor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <optional>
#include <string>
#include <utility>

#include "../device.h"
#include "../error.h"
#include "../tensor.h"
#include "../view.h"

DLX_BEGIN_NAMESPACE
namespace libtorch {
namespace detail {

// Torch calls the devices of ROCm "cuda" too.
inline DLDeviceType gpu_type() {
  static const DLDeviceType type = at::detail::getCUDAHooks().hasROCM() ? kDLROCM : kDLCUDA;
  return type;
}

inline DLDevice to_dlpack(c10::Device device) {
  if (device.is_cpu()) return kCpu;
  if (!device.is_cuda()) {
    fail(ErrorKind::kBuffer, "the device is ", device.str(), "; use the CPU, CUDA or ROCm");
  }
  if (!device.has_index()) device = c10::impl::getDeviceGuardImpl(c10::kCUDA)->getDevice();
  return {gpu_type(), device.index()};
}

inline c10::Device to_torch(DLDevice device) {
  if (is_host(device.device_type)) return c10::kCPU;
  if (!is_gpu(device.device_type) || static_cast<uint32_t>(device.device_id) > INT8_MAX) {
    fail(ErrorKind::kBuffer, "the device is ", to_string(device), "; use the CPU, CUDA or ROCm");
  }
  return {c10::kCUDA, static_cast<c10::DeviceIndex>(device.device_id)};
}

inline DLDataType to_dlpack(const at::Tensor& tensor) {
  try {
    return at::getDLDataType(tensor);
  } catch (const c10::Error&) {
    fail(ErrorKind::kBuffer, "DLPack has no code for the dtype ",
         c10::toString(tensor.scalar_type()), " on this torch; pass a view() with another");
  }
}

inline DLDataType to_dlpack(c10::ScalarType dtype) { return to_dlpack(at::empty({0}, dtype)); }

[[noreturn]] DLX_COLD inline void refuse(const at::Tensor& tensor) {
  const char* problem =
      !tensor.defined()         ? "is undefined; pass one that holds data"
      : tensor.is_conj()        ? "has the conjugate bit set; pass resolve_conj()"
      : tensor.is_neg()         ? "has the negative bit set; pass resolve_neg()"
      : tensor._is_zerotensor() ? "is a ZeroTensor with no memory; pass clone()"
      : tensor.is_meta()        ? "is on the meta device and has no memory; move it to another"
      : tensor.is_quantized()   ? "is quantized; pass dequantize() or int_repr()"
      : tensor.is_nested()      ? "is nested; pass its values()"
      : tensor.layout() != c10::kStrided ? "is not dense; pass to_dense()"
                                         : "is a wrapper with no memory; pass what it wraps";
  fail(ErrorKind::kBuffer, "the tensor ", problem);
}

// The storage of a tensor whose memory holds exactly its values.
DLX_INLINE const c10::Storage& checked_storage(const at::Tensor& tensor) {
  using Key = c10::DispatchKey;
  // Keys are allowed by list, so that a new kind of wrapper is refused.
  constexpr c10::DispatchKeySet kPlain{Key::Dense,
                                       Key::AutogradFunctionality,
                                       Key::ADInplaceOrView,
                                       Key::AutocastCPU,
                                       Key::AutocastCUDA,
                                       Key::Python,
                                       Key::PythonTLSSnapshot};
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  const uint64_t others = impl.key_set().raw_repr() & ~(kPlain.raw_repr() | c10::full_backend_mask);
  const c10::Storage& storage = impl.unsafe_storage();
  if (DLX_UNLIKELY(others != 0 || !storage || impl.is_meta())) refuse(tensor);
  if (impl.numel() == 0) return storage;
  const c10::IntArrayRef sizes = impl.sizes();
  const c10::IntArrayRef strides = impl.strides();
  int64_t last = impl.storage_offset();
  for (size_t axis = 0; axis < sizes.size(); ++axis) last += (sizes[axis] - 1) * strides[axis];
  const size_t needed = static_cast<size_t>(last + 1) * impl.dtype().itemsize();
  if (DLX_UNLIKELY(needed > storage.nbytes())) {
    fail(ErrorKind::kBuffer, "the tensor needs ", needed, " bytes, but its storage has ",
         storage.nbytes(), "; give the storage its memory back");
  }
  if (DLX_UNLIKELY(storage.data() == nullptr)) refuse(tensor);
  return storage;
}

// The owner inside a tvm-ffi tensor, which a kernel may keep after the call.
struct HeldStorage {
  void AllocData(DLTensor* tensor) const noexcept { tensor->data = first; }
  static void FreeData(DLTensor* /*tensor*/) noexcept {}

  c10::Storage storage;
  void* first;
};

// Where the kernel will not write, a copy-on-write tensor stays shared.
inline tvm::ffi::Tensor to_tvm_ffi(const at::Tensor& tensor, bool is_written) {
  const c10::Storage& storage = checked_storage(tensor);
  const DLDataType dtype = to_dlpack(tensor);
  const DLDevice device = to_dlpack(tensor.device());
  void* first = is_written ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr());
  const c10::IntArrayRef sizes = tensor.sizes();
  return tvm::ffi::Tensor::FromNDAllocStrided(
      HeldStorage{storage, first}, {sizes.data(), sizes.size()},
      {tensor.strides().data(), sizes.size()}, dtype, device);
}

inline int allocate(DLTensor* wanted, DLManagedTensorVersioned** out, void* context,
                    void (*set_error)(void*, const char*, const char*)) noexcept {
  try {
    const View view(*wanted);
    const auto options = at::dtype(at::toScalarType(view.dtype())).device(to_torch(view.device()));
    const at::Tensor made = at::empty({view.shape().data(), view.shape().size()}, options);
    *out = to_tvm_ffi(made, true).ToDLPackVersioned();
    return 0;
  } catch (const c10::OutOfMemoryError& error) {
    set_error(context, "MemoryError", error.what_without_backtrace());
  } catch (const c10::Error& error) {
    set_error(context, "RuntimeError", error.what_without_backtrace());
  } catch (const std::exception& error) {
    set_error(context, "ValueError", error.what());
  }
  return -1;
}

// The overload that takes `int` exists where torch has the member.
template <class Stream>
auto stream_handle(const Stream& stream, int /*preferred*/) -> decltype(stream.native_handle()) {
  return stream.native_handle();
}
template <class Stream>
void* stream_handle(const Stream& /*stream*/, long /*fallback*/) {
  fail(ErrorKind::kRuntime,
       "this torch lacks c10::Stream::native_handle(), so a kernel cannot get ",
       "its current stream; upgrade torch");
}

// While it lives, kernels on this thread get torch's allocator, and torch's current stream on the
// GPU of the first tensor that is on one.
class Environment {
 public:
  Environment() noexcept { TVMFFIEnvSetDLPackManagedTensorAllocator(allocate, 0, &allocator_); }
  Environment(const Environment&) = delete;
  Environment& operator=(const Environment&) = delete;
  ~Environment() {
    TVMFFIEnvSetDLPackManagedTensorAllocator(allocator_, 0, nullptr);
    if (gpu_) TVMFFIEnvSetStream(gpu_->device_type, gpu_->device_id, stream_, nullptr);
  }

  tvm::ffi::Tensor pass(const at::Tensor& tensor, bool is_written) {
    tvm::ffi::Tensor passed = to_tvm_ffi(tensor, is_written);
    if (!gpu_ && tensor.is_cuda()) {
      const DLDevice gpu = passed.device();
      void* current =
          stream_handle(c10::impl::getDeviceGuardImpl(c10::kCUDA)->getStream(tensor.device()), 0);
      TVM_FFI_CHECK_SAFE_CALL(
          TVMFFIEnvSetStream(gpu.device_type, gpu.device_id, current, &stream_));
      gpu_ = gpu;
    }
    return passed;
  }

 private:
  std::optional<DLDevice> gpu_;
  // What tvm-ffi had before.
  DLPackManagedTensorAllocator allocator_ = nullptr;
  void* stream_ = nullptr;
};

}  // namespace detail

// A torch tensor on the memory of one that a tvm-ffi function has returned.
inline at::Tensor to_torch(const tvm::ffi::Tensor& tensor) {
  const ValidView view(*tensor.GetDLTensorPtr());
  const c10::Device device = detail::to_torch(view.device());
  const auto options = at::dtype(at::toScalarType(view.dtype())).device(device);
  const c10::IntArrayRef sizes(view.shape().data(), view.shape().size());
  if (view.element_count() == 0) return at::empty(sizes, options);
  const c10::IntArrayRef strides(view.strides().data(), view.strides().size());
  if (std::any_of(strides.begin(), strides.end(), [](int64_t each) { return each < 0; })) {
    fail(ErrorKind::kBuffer, "the tensor has the strides ", to_string(view.strides()),
         ", but torch has no negative ones; return a copy");
  }
  const auto hold = [tensor](void* /*data*/) {};
  return at::from_blob(reinterpret_cast<void*>(view.address()), sizes, strides, hold, options,
                       device);
}

}  // namespace libtorch
DLX_END_NAMESPACE
