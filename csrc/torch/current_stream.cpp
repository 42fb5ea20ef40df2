#include "current_stream.h"

#include <c10/core/Event.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <initializer_list>
#include <optional>
#include <string>

#ifdef _WIN32
#define NOMINMAX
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

// Functions of c10::cuda, whose header needs the toolkit. Its CUDAStream is a c10::Stream.
struct CudaStreams {
  template <class Function>
  static Function* find(const char* name) noexcept {
    return find_function<Function>({"libc10_cuda.so"}, name);
  }

  using Current = c10::Stream(c10::DeviceIndex);
  using Handle = void*(const c10::Stream*);
  using External = c10::Stream(void*, c10::DeviceIndex);
  Current* current = find<Current>("_ZN3c104cuda20getCurrentCUDAStreamEa");
  Handle* handle = find<Handle>("_ZNK3c104cuda10CUDAStream6streamEv");
  External* external = find<External>("_ZN3c104cuda21getStreamFromExternalEP11CUstream_sta");

  bool found() const noexcept { return current && handle && external; }
};

const CudaStreams cuda_streams;
// The CUDA devices that those functions serve. 0 until torch has given a stream for one.
std::atomic<uint32_t> served_cuda_devices{0};

// Torch's own streams have small odd ids, and are never destroyed.
DLX_INLINE void* cuda_handle(const c10::Stream& stream) {
  constexpr uint64_t kDevices = 16;
  constexpr uint64_t kIds = 1024;
  static std::atomic<void*> known[kDevices][kIds / 2];
  const auto id = static_cast<uint64_t>(stream.id());
  const auto device = static_cast<uint8_t>(stream.device_index());
  if (id == 0) return nullptr;
  if (id >= kIds || id % 2 == 0 || device >= kDevices) return cuda_streams.handle(&stream);
  std::atomic<void*>& entry = known[device][id / 2];
  void* handle = entry.load(std::memory_order_acquire);
  if (DLX_UNLIKELY(handle == nullptr)) {
    handle = cuda_streams.handle(&stream);
    entry.store(handle, std::memory_order_release);
  }
  return handle;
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
    if (cuda_streams.found()) served_cuda_devices.store(Devices::count(c10::kCUDA));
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
  if (device.device_type != kDLCUDA || static_cast<uint32_t>(device.device_id) >= served) {
    return any_stream(device);
  }
  return cuda_handle(cuda_streams.current(static_cast<c10::DeviceIndex>(device.device_id)));
}

bool order_after_current(c10::Device device, void* consumer) {
  if (consumer == current_stream(Devices::to_dlpack(device))) return true;
  if (!cuda_streams.found()) return false;
  try {
    c10::Event event(c10::kCUDA);
    event.record(cuda_streams.current(device.index()));
    event.block(cuda_streams.external(consumer, device.index()));
  } catch (...) {
    rethrow_as(dlx::ErrorKind::kRuntime, "order the streams");
  }
  return true;
}

}  // namespace torch_dlpack_ext
