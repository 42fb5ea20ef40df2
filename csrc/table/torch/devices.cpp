#include "devices.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <cstdlib>

#include "errors.h"

namespace torch_dlpack_ext {
namespace {

struct DevicePair {
  c10::DeviceType torch;
  DLDeviceType dlpack;
};

constexpr auto kMaia = static_cast<DLDeviceType>(17);
constexpr DevicePair kDevicePairs[] = {
    {c10::kCPU, kDLCPU},     {c10::kMPS, kDLMetal},          {c10::kXPU, kDLOneAPI},
    {c10::kMAIA, kMaia},     {c10::kPrivateUse1, kDLExtDev}, {c10::DeviceType::OPENCL, kDLOpenCL},
    {c10::kMTIA, kDLExtDev},
};

}  // namespace

void Devices::initialize() {
  const auto version = py::checked(PyImport_ImportModule("torch.version"));
  const auto built_with = [&](const char* toolkit) {
    const auto release = dlx::python::optional_attribute(version.get(), toolkit);
    return release && release.get() != Py_None;
  };
  gpu_type_ = built_with("hip") ? kDLROCM : kDLCUDA;
  has_gpu_support_ = built_with("hip") || built_with("cuda");
  // The loader knows a switch's spellings. A program that loads us by path need not have it.
  // NOLINTNEXTLINE(concurrency-mt-unsafe)
  if (std::getenv("TORCH_DLPACK_EXT_FORCE_ATEN") != nullptr) {
    const auto settings = py::checked(PyImport_ImportModule("_torch_dlpack_ext.settings"));
    force_aten_ =
        py::checked(PyObject_CallMethod(settings.get(), "is_set", "s", "FORCE_ATEN")).get() ==
        Py_True;
  }
}

std::optional<DLDeviceType> Devices::dlpack_type(c10::DeviceType type) noexcept {
  if (type == c10::kCUDA) return gpu_type_;
  for (const DevicePair& pair : kDevicePairs) {
    if (pair.torch == type) return pair.dlpack;
  }
  return std::nullopt;
}

std::optional<c10::DeviceType> Devices::torch_type(DLDeviceType type) noexcept {
  if (type == gpu_type_ || (type == kDLCUDAManaged && gpu_type_ == kDLCUDA)) return c10::kCUDA;
  // Two backends share this code. Where both have devices it is PrivateUse1's, as torch imports it.
  if (type == kDLExtDev && count(c10::kPrivateUse1) == 0 && count(c10::kMTIA) > 0)
    return c10::kMTIA;
  for (const DevicePair& pair : kDevicePairs) {
    if (pair.dlpack == type) return pair.torch;
  }
  return std::nullopt;
}

DLDevice Devices::to_dlpack(c10::Device device) {
  const std::optional<DLDeviceType> type = dlpack_type(device.type());
  if (!type) refuse("device ", device.str(), " has no DLPack code; move the tensor with to()");
  if (device.is_cpu() || !device.has_index()) return {*type, 0};
  const bool real_xpu = device.is_xpu() && device.index() < count(c10::kXPU);
  return {*type, real_xpu ? compat::xpu_dlpack_id(device.index()) : device.index()};
}

int Devices::count(c10::DeviceType type) noexcept {
  // FakeTensorMode registers a CUDA guard in builds that have no CUDA.
  if ((type == c10::kCUDA && !has_gpu_support_) || !c10::impl::hasDeviceGuardImpl(type)) return 0;
  return c10::impl::getDeviceGuardImpl(type)->deviceCount();
}

c10::Device Devices::find_accelerator(DLDevice device) {
  const std::optional<c10::DeviceType> type = torch_type(device.device_type);
  const int available = type ? count(*type) : 0;
  for (int at = 0; type && at < available; ++at) {
    const auto index = static_cast<c10::DeviceIndex>(at);
    if (device.device_id == (*type == c10::kXPU ? compat::xpu_dlpack_id(index) : at)) {
      return {*type, index};
    }
  }
  refuse("torch has no device ", dlx::to_string(device), " (it sees ", available,
         " of that type); use a torch build and a machine with it, or copy to the CPU");
}

dlx::python::Ref Devices::backend_module(c10::DeviceType type) {
  const auto torch = dlx::python::checked(PyImport_ImportModule("torch"));
  const std::string name = c10::DeviceTypeName(type, /*lower_case=*/true);
  return dlx::python::optional_attribute(torch.get(), name.c_str());
}

void Devices::start_backend(c10::DeviceType type) {
  static std::atomic<bool> started[c10::COMPILE_TIME_MAX_DEVICE_TYPES];
  std::atomic<bool>& done = started[static_cast<int>(type)];
  if (done.load()) return;
  if (const auto module = backend_module(type)) {
    if (const auto start = dlx::python::optional_attribute(module.get(), "_lazy_init")) {
      dlx::python::checked(PyObject_CallNoArgs(start.get()));
    }
  }
  done.store(true);
}

}  // namespace torch_dlpack_ext
