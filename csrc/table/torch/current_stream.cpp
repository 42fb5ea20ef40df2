#include "current_stream.h"

#include <c10/core/Event.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ScopeExit.h>

#include <atomic>
#include <initializer_list>
#include <optional>
#include <string>

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

#include <dlx/python/lifetime.h>

#include "devices.h"
#include "errors.h"

namespace torch_dlpack_ext {
namespace {

// Looks only in libraries that torch has loaded.
template <class Function>
Function* find_function(std::initializer_list<const char*> libraries, const char* name) noexcept {
  for (const char* library : libraries) {
#ifdef _WIN32
    HMODULE handle = GetModuleHandleA(library);
    auto function = handle != nullptr ? GetProcAddress(handle, name) : nullptr;
#else
    void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
    void* function = handle != nullptr ? dlsym(handle, name) : nullptr;
#endif
    if (function != nullptr) return reinterpret_cast<Function*>(function);
  }
  return nullptr;
}

auto gpu_stream_function() noexcept {
  static const auto function = find_function<int32_t(int32_t device_index, void** stream)>(
      {"libtorch_cuda.so", "libtorch_hip.so", "torch_cuda.dll", "torch_hip.dll"},
      "aoti_torch_get_current_cuda_stream");
  return function;
}

// The CUDA devices that gpu_stream_function() serves. 0 until it has given a stream for one.
std::atomic<uint32_t> served_cuda_devices{0};

// Whether torch takes the result of `function` for the stream that it was asked for.
bool gives_right_streams(ExternalStream* function, c10::Device device, void* handle) {
  const c10::Stream stream = function(handle, device.index());
  if (stream.device() != device) return false;
  const c10::impl::DeviceGuardImplInterface* cuda = c10::impl::getDeviceGuardImpl(c10::kCUDA);
  const c10::Stream before = cuda->exchangeStream(stream);
  const auto restore = c10::make_scope_exit([&] { cuda->exchangeStream(before); });
  return current_stream(Devices::to_dlpack(device)) == handle;
}

// Empty where this torch cannot make one in C++.
std::optional<c10::Stream> stream_of(void* handle, c10::Device device) {
  if (handle == nullptr) return c10::Stream(c10::Stream::DEFAULT, device);
  static auto* const function =
      find_function<ExternalStream>({"libc10_cuda.so"}, kExternalStreamName);
  static const bool works = function != nullptr && gives_right_streams(function, device, handle);
  return works ? std::optional(function(handle, device.index())) : std::nullopt;
}

// For backends, and versions of torch, that give the handle only in Python.
DLX_NOINLINE void* ask_python(c10::Stream stream) {
  using dlx::python::optional_attribute;
  const dlx::python::GilLock locked;
  const auto module = Devices::backend_module(stream.device_type());
  const auto current = module ? optional_attribute(module.get(), "current_stream") : module;
  if (!current && stream.id() == 0) return nullptr;
  if (current) {
    const int index = stream.device().index();  // NOLINT(bugprone-signed-char-misuse)
    const auto object = dlx::python::checked(PyObject_CallFunction(current.get(), "i", index));
    const std::string own_name = c10::DeviceTypeName(stream.device_type(), true) + "_stream";
    if (auto handle = optional_attribute(
            object.get(), stream.device().is_xpu() ? "sycl_queue" : own_name.c_str())) {
      void* address = PyLong_AsVoidPtr(handle.get());
      if (address == nullptr && PyErr_Occurred() != nullptr) throw dlx::python::PythonError();
      return address;
    }
  }
  dlx::fail(dlx::ErrorKind::kRuntime, "torch gives no native handle for the current stream of ",
            stream.device().str(), "; upgrade torch and the backend");
}

void* accelerator_stream(c10::Device device) {
  void* handle = nullptr;
  if (device.is_cuda() && gpu_stream_function() != nullptr &&
      gpu_stream_function()(device.index(), &handle) == 0) {
    if (Devices::gpu_type() == kDLCUDA) served_cuda_devices.store(Devices::count(c10::kCUDA));
    return handle;
  }
  const c10::Stream stream = c10::impl::getDeviceGuardImpl(device.type())->getStream(device);
  std::optional<void*> native;
  try {
    native = compat::native_handle(stream, 0);
  } catch (const c10::Error&) {
    native = std::nullopt;  // the backend does not implement it
  }
  return native ? *native : ask_python(stream);
}

DLX_NOINLINE void* any_stream(DLDevice device) {
  const DLDeviceType type = device.device_type;
  // Torch gives MPS one queue, which it keeps to itself.
  if (dlx::is_host(type) || type == kDLMetal) return nullptr;
  if (!dlx::is_gpu(type) && type != kDLOneAPI) {
    const std::optional<c10::DeviceType> backend = Devices::torch_type(type);
    if (!backend || Devices::count(*backend) == 0) return nullptr;
  }
  try {
    return accelerator_stream(Devices::to_torch(device));
  } catch (...) {
    rethrow_as(dlx::ErrorKind::kRuntime, "give its current stream");
  }
}

}  // namespace

bool resolves_gpu_stream() noexcept { return gpu_stream_function() != nullptr; }

void* current_stream(DLDevice device) {
  const uint32_t served = served_cuda_devices.load(std::memory_order_relaxed);
  void* handle = nullptr;
  if (device.device_type != kDLCUDA || static_cast<uint32_t>(device.device_id) >= served ||
      DLX_UNLIKELY(gpu_stream_function()(device.device_id, &handle) != 0)) {
    return any_stream(device);
  }
  return handle;
}

bool order_after_current(c10::Device device, void* consumer) {
  if (consumer == current_stream(Devices::to_dlpack(device))) return true;
  try {
    const std::optional<c10::Stream> waiting = stream_of(consumer, device);
    if (!waiting) return false;
    c10::Event event(c10::kCUDA);
    event.record(c10::impl::getDeviceGuardImpl(c10::kCUDA)->getStream(device));
    event.block(*waiting);
  } catch (...) {
    rethrow_as(dlx::ErrorKind::kRuntime, "order the streams");
  }
  return true;
}

}  // namespace torch_dlpack_ext
