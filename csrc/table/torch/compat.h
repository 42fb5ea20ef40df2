// What differs between versions of Python, and of torch's public interface. internals.h has the
// private parts of torch.
#pragma once

#include <Python.h>

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/XPUHooksInterface.h>
#include <c10/core/Stream.h>
#include <torch/version.h>

#include <atomic>
#include <optional>

#include <dlx/core/abi.h>
#include <dlx/python/stable_abi.h>

#define TORCH_AT_LEAST(major, minor) \
  (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= (major) * 100 + (minor))

namespace torch_dlpack_ext::compat {

// Whether torch's own capsules give an axis of one element the stride 1.
inline constexpr bool kRewritesStrides = !TORCH_AT_LEAST(2, 10);

// Whether __dlpack__(stream=None) makes the default stream wait.
inline constexpr bool kNoStreamIsTheDefault = TORCH_AT_LEAST(2, 9);

// Whether a storage can be given the function that makes its copy before a write.
#if __has_include(<c10/core/StorageMaterializer.h>)
inline constexpr bool kHasMaterializers = true;
DLX_INLINE bool has_materializer(const c10::StorageImpl& storage) noexcept {
  return storage.has_materializer();
}
inline void set_materializer(c10::StorageImpl& storage, void (*copy)(c10::StorageImpl*)) {
  storage.set_materializer(copy);
}
#else
inline constexpr bool kHasMaterializers = false;
DLX_INLINE bool has_materializer(const c10::StorageImpl& /*storage*/) noexcept { return false; }
inline void set_materializer(c10::StorageImpl& /*storage*/, void (* /*copy*/)(c10::StorageImpl*)) {}
#endif

// By value, because the method is not const in torch 2.4.
DLX_INLINE uint64_t bits_of(c10::DispatchKeySet keys) noexcept { return keys.raw_repr(); }

// As dlx::python::holds_gil(), with fewer calls.
DLX_INLINE bool has_gil() noexcept {
#if PY_VERSION_HEX >= 0x030D0000
  return PyThreadState_GetUnchecked() != nullptr;
#elif PY_VERSION_HEX >= 0x030C0000
  return _PyThreadState_UncheckedGet() != nullptr;
#elif defined(__linux__)
  // These versions give the state of whichever thread has the GIL, and that thread may free it.
  // So it is read only if it was this thread's the last time.
  static std::atomic<const PyThreadState*> last_state{nullptr};
  static std::atomic<pthread_t> last_thread{};
  const PyThreadState* running = _PyThreadState_UncheckedGet();
  const pthread_t self = pthread_self();
  if (DLX_UNLIKELY(running == nullptr)) return false;
  if (DLX_UNLIKELY(running != last_state.load(std::memory_order_acquire)) ||
      DLX_UNLIKELY(self != last_thread.load(std::memory_order_relaxed))) {
    if (!dlx::python::holds_gil()) return false;
    last_thread.store(self, std::memory_order_relaxed);
    last_state.store(running, std::memory_order_release);
  }
  return running->thread_id == reinterpret_cast<unsigned long>(self);
#else
  return dlx::python::holds_gil();
#endif
}

// The device_id that ATen gives an XPU device.
inline int32_t xpu_dlpack_id(c10::DeviceIndex index) {
#if TORCH_AT_LEAST(2, 16)
  return index;
#else
  return at::detail::getXPUHooks().getGlobalIdxFromDevice(c10::Device(c10::kXPU, index));
#endif
}

// The overloads that take `int` exist where torch has the member; those that take `long` stand in.
template <class Stream>
auto native_handle(const Stream& stream, int) -> std::optional<decltype(stream.native_handle())> {
  return stream.native_handle();
}
template <class Stream>
std::optional<void*> native_handle(const Stream& /*stream*/, long) {
  return std::nullopt;
}

// Named tensors have left torch.
template <class Impl>
auto has_names(const Impl& impl, int) -> decltype(impl.has_named_tensor_meta()) {
  return impl.has_named_tensor_meta();
}
inline bool has_names(const c10::TensorImpl& /*impl*/, long) { return false; }

// torch.overrides.redispatch_function asks to skip the next __torch_function__ check.
template <class State = at::impl::PythonTorchFunctionTLS>
auto skips_torch_function(int) -> decltype(State::peek_skip_next()) {
  return State::peek_skip_next();
}
inline bool skips_torch_function(long) { return false; }

template <class State = at::impl::PythonTorchFunctionTLS>
auto end_torch_function_skip(int) -> decltype(State::exchange_skip_next(false)) {
  return State::exchange_skip_next(false);
}
inline bool end_torch_function_skip(long) { return false; }

}  // namespace torch_dlpack_ext::compat
