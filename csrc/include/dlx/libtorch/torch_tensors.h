// Torch's tensors as tvm-ffi's and back, and the stream and the allocator that a kernel gets.
#pragma once

// ATen's copy of dlpack.h may be older than tvm-ffi needs, and the first one included is in force.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include <ATen/DLConvertor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <optional>
#include <vector>

#include "../core/device.h"
#include "../core/error.h"
#include "../core/view.h"
#include "torch_rules.h"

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
  if (tensor.defined()) refuse_known_keys(tensor.key_set());
  const char* problem = !tensor.defined() ? "is undefined; pass one that holds data"
                        : tensor.is_meta()
                            ? "is on the meta device and has no memory; move it to another"
                            : "is a wrapper with no memory; pass what it wraps";
  fail(ErrorKind::kBuffer, "the tensor ", problem);
}

// A torch tensor as a tvm-ffi object, with its own shape and strides. It borrows the memory from
// the caller's tensor, and holds it only if the kernel keeps the object after the call.
class LentTensor : public tvm::ffi::TensorObj {
 public:
  // Refuses a tensor whose memory does not hold exactly its values. Where the kernel will not
  // write, a copy-on-write tensor stays shared.
  DLX_INLINE void borrow(const at::Tensor& tensor, bool is_written) {
    using Key = c10::DispatchKey;
    // Keys are allowed by list, so that a new kind of wrapper is refused.
    constexpr c10::DispatchKeySet kPlain{Key::Dense,
                                         Key::AutogradFunctionality,
                                         Key::ADInplaceOrView,
                                         Key::AutocastCPU,
                                         Key::AutocastCUDA,
                                         Key::Python,
                                         Key::PythonTLSSnapshot};
    const uint64_t others = ~(c10::DispatchKeySet(kPlain).raw_repr() | c10::full_backend_mask);
    const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
    const c10::Storage& storage = impl.unsafe_storage();
    if (DLX_UNLIKELY((impl.key_set().raw_repr() & others) != 0 || !storage || impl.is_meta())) {
      refuse(tensor);
    }
    if (impl.dtype() != known_dtype_) {
      dtype = to_dlpack(tensor);
      known_dtype_ = impl.dtype();
    }
    device = impl.is_cpu() ? kCpu : to_dlpack(impl.device());
    borrowed_ = &storage;
    byte_offset = 0;
    data = nullptr;
    const int64_t last = copy_extents(impl.sizes(), impl.strides());
    if (impl.numel() == 0) return;
    const size_t width = impl.dtype().itemsize();
    const size_t offset = static_cast<size_t>(impl.storage_offset()) * width;
    const size_t needed = offset + static_cast<size_t>(last + 1) * width;
    if (DLX_UNLIKELY(needed > storage.nbytes())) {
      fail(ErrorKind::kBuffer, "the tensor needs ", needed, " bytes, but its storage has ",
           storage.nbytes(), "; give the storage its memory back");
    }
    void* base = is_written ? storage.mutable_data() : const_cast<void*>(storage.data());
    if (DLX_UNLIKELY(base == nullptr)) refuse(tensor);
    data = static_cast<char*>(base) + offset;
  }

  // Whether anyone else has a strong or a weak reference to this object.
  DLX_INLINE bool is_kept() noexcept {
    constexpr uint64_t kOneOfEach = uint64_t{1} << 32 | 1;
    const auto& counts = reinterpret_cast<std::atomic<uint64_t>&>(header_.combined_ref_count);
    return counts.load(std::memory_order_acquire) != kOneOfEach;
  }

  // The borrowed tensor must still live.
  void hold() noexcept { held_ = *borrowed_; }

 private:
  // Returns how many elements the last one lies behind the first.
  DLX_INLINE int64_t copy_extents(c10::IntArrayRef sizes, c10::IntArrayRef steps) {
    if (DLX_UNLIKELY(extents_.size() <= 2 * sizes.size())) extents_.resize(2 * sizes.size() + 1);
    ndim = static_cast<int32_t>(sizes.size());
    shape = extents_.data();
    strides = shape + ndim;
    int64_t last = 0;
    for (size_t axis = 0; axis < sizes.size(); ++axis) {
      shape[axis] = sizes[axis];
      strides[axis] = steps[axis];
      last += (sizes[axis] - 1) * steps[axis];
    }
    return last;
  }

  caffe2::TypeMeta known_dtype_;  // what `dtype` stands for
  const c10::Storage* borrowed_ = nullptr;
  c10::Storage held_;
  std::vector<int64_t> extents_;
};

inline int allocate(DLTensor* wanted, DLManagedTensorVersioned** out, void* context,
                    void (*set_error)(void*, const char*, const char*)) noexcept {
  try {
    const View view(*wanted);
    const auto options = at::dtype(at::toScalarType(view.dtype())).device(to_torch(view.device()));
    const at::Tensor made = at::empty({view.shape().data(), view.shape().size()}, options);
    const auto object = tvm::ffi::make_object<LentTensor>();
    object->borrow(made, true);
    object->hold();
    *out = object->ToDLPackVersioned();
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
  DLX_INLINE Environment() noexcept : pool_(pool_of_thread()), first_(pool_.used) {
    TVMFFIEnvSetDLPackManagedTensorAllocator(allocate, 0, &allocator_);
  }
  Environment(const Environment&) = delete;
  Environment& operator=(const Environment&) = delete;
  DLX_INLINE ~Environment() {
    TVMFFIEnvSetDLPackManagedTensorAllocator(allocator_, 0, nullptr);
    if (gpu_) TVMFFIEnvSetStream(gpu_->device_type, gpu_->device_id, stream_, nullptr);
    for (size_t at = first_; at < pool_.used; ++at) {
      if (DLX_UNLIKELY(pool_.tensors[at].object->is_kept())) give_away(pool_.tensors[at]);
    }
    pool_.used = first_;
  }

  // The result is valid while this object lives, and `tensor` must live as long.
  DLX_INLINE tvm::ffi::AnyView pass(const at::Tensor& tensor, bool is_written) {
    if (DLX_UNLIKELY(pool_.used == pool_.tensors.size())) pool_.tensors.emplace_back();
    const size_t at = pool_.used++;
    LentTensor& object = *pool_.tensors[at].object;
    object.borrow(tensor, is_written);
    if (!gpu_ && object.device.device_type != kDLCPU) set_stream(tensor.device(), object.device);
    return pool_.tensors[at].handle;
  }

 private:
  struct Pooled {
    Pooled() : Pooled(tvm::ffi::make_object<LentTensor>()) {}
    explicit Pooled(const tvm::ffi::ObjectPtr<LentTensor>& made)
        : object(made.get()), handle(made) {}

    LentTensor* object;
    tvm::ffi::Tensor handle;
  };

  // Making an object for each argument would take longer than all the rest of a call. A call
  // inside a kernel uses the objects behind those of the outer call.
  struct Pool {
    std::vector<Pooled> tensors;
    size_t used = 0;
  };
  DLX_INLINE static Pool& pool_of_thread() noexcept {
    // A plain pointer takes one lookup, where an object with a destructor takes two.
    static thread_local Pool* known = nullptr;
    if (DLX_UNLIKELY(known == nullptr)) {
      static thread_local Pool pool;
      known = &pool;
    }
    return *known;
  }

  DLX_NOINLINE static void give_away(Pooled& kept) {
    kept.object->hold();
    kept = {};
  }

  DLX_NOINLINE void set_stream(c10::Device device, DLDevice gpu) {
    void* current = stream_handle(c10::impl::getDeviceGuardImpl(c10::kCUDA)->getStream(device), 0);
    TVM_FFI_CHECK_SAFE_CALL(TVMFFIEnvSetStream(gpu.device_type, gpu.device_id, current, &stream_));
    gpu_ = gpu;
  }

  Pool& pool_;
  size_t first_;
  std::optional<DLDevice> gpu_;
  // What tvm-ffi had before.
  DLPackManagedTensorAllocator allocator_ = nullptr;
  void* stream_ = nullptr;
};

}  // namespace detail

// A torch tensor on the memory of one that a tvm-ffi function has returned.
inline at::Tensor to_torch(const tvm::ffi::Tensor& tensor) {
  if (!tensor.defined()) fail(ErrorKind::kType, "expected a tensor, got None; check the result");
  const ValidView view(*tensor.GetDLTensorPtr());
  const c10::Device device = detail::to_torch(view.device());
  const auto options = at::dtype(at::toScalarType(view.dtype())).device(device);
  const c10::IntArrayRef sizes(view.shape().data(), view.shape().size());
  if (view.element_count() == 0) return at::empty(sizes, options);
  const c10::IntArrayRef strides(view.strides().data(), view.strides().size());
  check_importable(view);
  const auto hold = [tensor](void* /*data*/) {};
  return at::from_blob(reinterpret_cast<void*>(view.address()), sizes, strides, hold, options,
                       device);
}

}  // namespace libtorch
DLX_END_NAMESPACE
