// Devices in both directions, and which of them take the tuned path.
#pragma once

#include "internals.h"

#include <optional>

#include <dlx/core/device.h>
#include <dlx/python/object.h>

namespace torch_dlpack_ext {

class Devices {
 public:
  // Needs the GIL. Makes no device call.
  static void initialize();

  // What this build's `cuda` devices are: kDLCUDA or kDLROCM.
  static DLDeviceType gpu_type() noexcept { return gpu_type_; }

  static bool is_tuned(c10::DeviceType type) noexcept {
    return !force_aten_ && (type == c10::kCPU || type == c10::kCUDA);
  }

  // Empty for a type that has no counterpart.
  static std::optional<DLDeviceType> dlpack_type(c10::DeviceType type) noexcept;
  static std::optional<c10::DeviceType> torch_type(DLDeviceType type) noexcept;

  // Refuses a device without a DLPack code.
  static DLDevice to_dlpack(c10::Device device);

  // Refuses a device that this torch build or this machine lacks.
  DLX_INLINE static c10::Device to_torch(DLDevice device) {
    return dlx::is_host(device.device_type) ? c10::Device(c10::kCPU) : find_accelerator(device);
  }

  // 0 where this build has no such backend.
  static int count(c10::DeviceType type) noexcept;

  // The backend's Python module, such as torch.cuda, if it has one. Needs the GIL.
  static dlx::python::Ref backend_module(c10::DeviceType type);

  // Does the set-up that torch does before its own first tensor on a backend. Needs the GIL.
  static void start_backend(c10::DeviceType type);

 private:
  static c10::Device find_accelerator(DLDevice device);

  static inline DLDeviceType gpu_type_ = kDLCUDA;
  static inline bool has_gpu_support_ = false;
  static inline bool force_aten_ = false;
};

}  // namespace torch_dlpack_ext
