// DLPack's types: the official header if there is one, plus what a copy older than 1.2 lacks.
// All copies share one include guard, so the first one included is the one in force. Torch's copy
// is not looked for: it is often older than one that the program includes later.
#pragma once

#include <cstdint>

#include "config.h"

#ifndef DLPACK_DLPACK_H_
#if __has_include(<dlpack/dlpack.h>)
#include <dlpack/dlpack.h>
#else
#include "dlpack_types.h"
#endif
#endif

// Another version of the kit may already have filled the gaps.
#ifndef DLX_DLPACK_COMPLETED
#define DLX_DLPACK_COMPLETED
extern "C" {

#ifndef DLPACK_MAJOR_VERSION
struct DLPackVersion {
  uint32_t major;
  uint32_t minor;
};

struct DLManagedTensorVersioned {
  DLPackVersion version;
  void* manager_ctx;
  void (*deleter)(DLManagedTensorVersioned*);
  uint64_t flags;
  DLTensor dl_tensor;
};
#endif

#if !defined(DLPACK_MAJOR_VERSION) || (DLPACK_MAJOR_VERSION == 1 && DLPACK_MINOR_VERSION < 2)
using DLPackManagedTensorAllocator = int (*)(DLTensor*, DLManagedTensorVersioned**, void*,
                                             void (*)(void*, const char*, const char*));
using DLPackManagedTensorFromPyObjectNoSync = int (*)(void*, DLManagedTensorVersioned**);
using DLPackManagedTensorToPyObjectNoSync = int (*)(DLManagedTensorVersioned*, void**);
using DLPackDLTensorFromPyObjectNoSync = int (*)(void*, DLTensor*);
using DLPackCurrentWorkStream = int (*)(DLDeviceType, int32_t, void**);

struct DLPackExchangeAPIHeader {
  DLPackVersion version;
  DLPackExchangeAPIHeader* prev_api;
};

struct DLPackExchangeAPI {
  DLPackExchangeAPIHeader header;
  DLPackManagedTensorAllocator managed_tensor_allocator;
  DLPackManagedTensorFromPyObjectNoSync managed_tensor_from_py_object_no_sync;
  DLPackManagedTensorToPyObjectNoSync managed_tensor_to_py_object_no_sync;
  DLPackDLTensorFromPyObjectNoSync dltensor_from_py_object_no_sync;
  DLPackCurrentWorkStream current_work_stream;
};
#endif
}
#endif

// What code that includes the official header after ours would otherwise miss.
#if defined(DLX_OWN_DLPACK_TYPES) && !defined(DLPACK_MAJOR_VERSION)
#define DLPACK_MAJOR_VERSION 1
#define DLPACK_MINOR_VERSION 4
#endif
#ifndef DLPACK_FLAG_BITMASK_READ_ONLY
#define DLPACK_FLAG_BITMASK_READ_ONLY 1UL
#endif
#ifndef DLPACK_FLAG_BITMASK_IS_COPIED
#define DLPACK_FLAG_BITMASK_IS_COPIED 2UL
#endif
#ifndef DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED
#define DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED 4UL
#endif

DLX_BEGIN_NAMESPACE

// The version of the kit's tables, and of most of its tensors, whichever header is in force.
inline constexpr DLPackVersion kVersion{1, 3};

// kVersion, or 1.4 for a tensor that needs its codes: bcomplex, and the devices from the TPU on.
constexpr DLPackVersion version_for(const DLTensor& tensor) noexcept {
  const bool is_later = tensor.dtype.code >= 18 || tensor.device.device_type >= 19;
  return is_later ? DLPackVersion{1, 4} : kVersion;
}

// A bit of DLManagedTensorVersioned::flags: the consumer must not write.
inline constexpr uint64_t kReadOnly = 1;
// The flag of a copy that the consumer has to itself.
inline constexpr uint64_t kCopied = 2;
// The flag of a type below 8 bits that takes a whole byte for each element.
inline constexpr uint64_t kPadded = 4;

DLX_END_NAMESPACE
