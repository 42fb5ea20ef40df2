#include "stream.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>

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

using GpuStreamFunction = int32_t (*)(int32_t device_index, void** stream);

// Looks only in libraries that torch has loaded.
GpuStreamFunction find_gpu_stream_function() noexcept {
  const char* name = "aoti_torch_get_current_cuda_stream";
#ifdef _WIN32
  for (const char* library : {"torch_cuda.dll", "torch_hip.dll"}) {
    HMODULE handle = GetModuleHandleA(library);
    if (auto function = handle != nullptr ? GetProcAddress(handle, name) : nullptr) {
      return reinterpret_cast<GpuStreamFunction>(function);
    }
  }
#else
  for (const char* library : {"libtorch_cuda.so", "libtorch_hip.so"}) {
    void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
    if (void* function = handle != nullptr ? dlsym(handle, name) : nullptr) {
      return reinterpret_cast<GpuStreamFunction>(function);
    }
  }
#endif
  return nullptr;
}

GpuStreamFunction gpu_stream_function() noexcept {
  static const GpuStreamFunction function = find_gpu_stream_function();
  return function;
}

// For backends, and versions of torch, that give the handle only in Python.
DLX_NOINLINE void* ask_python(c10::Stream stream) {
  using dlx::python::detail::optional_attribute;
  const dlx::python::detail::GilLock locked;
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

}  // namespace

bool resolves_gpu_stream() noexcept { return gpu_stream_function() != nullptr; }

void* current_stream(DLDevice device) {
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

}  // namespace torch_dlpack_ext
