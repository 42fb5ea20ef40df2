// Devices: compared, classified and named.
#pragma once

#include <string>

#include "abi.h"

DLX_BEGIN_NAMESPACE

// Ordinary host memory.
inline constexpr DLDevice kCpu{kDLCPU, 0};

// CPU memory that is pinned for a TPU. Headers before DLPack 1.4 have no name for it.
inline constexpr auto kTpuHost = static_cast<DLDeviceType>(20);

// Equality, which DLPack's structs lack.
constexpr bool same(DLDevice left, DLDevice right) noexcept {
  return left.device_type == right.device_type && left.device_id == right.device_id;
}

// Ordinary or pinned CPU memory, which has no stream.
constexpr bool is_host(DLDeviceType type) noexcept {
  return type == kDLCPU || type == kDLCUDAHost || type == kDLROCMHost || type == kTpuHost;
}

// CUDA or ROCm memory, whose streams the Python protocol passes as integers.
constexpr bool is_gpu(DLDeviceType type) noexcept {
  return type == kDLCUDA || type == kDLROCM || type == kDLCUDAManaged;
}

// Whether `data` is a buffer handle, to which no offset may be added.
constexpr bool has_opaque_data(DLDeviceType type) noexcept {
  return type == kDLMetal || type == kDLOpenCL || type == kDLVulkan || type == kDLWebGPU;
}

// Such as "cuda".
DLX_COLD inline std::string to_string(DLDeviceType type) {
  if (type == kTpuHost) return "tpu_host";
  switch (type) {
    case kDLCPU:
      return "cpu";
    case kDLCUDA:
      return "cuda";
    case kDLCUDAHost:
      return "cuda_host";
    case kDLCUDAManaged:
      return "cuda_managed";
    case kDLROCM:
      return "rocm";
    case kDLROCMHost:
      return "rocm_host";
    case kDLMetal:
      return "metal";
    case kDLOneAPI:
      return "oneapi";
    case kDLExtDev:
      return "ext_dev";
    default:
      return "device type " + std::to_string(static_cast<int32_t>(type));
  }
}

// Such as "cuda:1".
DLX_COLD inline std::string to_string(DLDevice device) {
  return to_string(device.device_type) + ":" + std::to_string(device.device_id);
}

DLX_END_NAMESPACE
