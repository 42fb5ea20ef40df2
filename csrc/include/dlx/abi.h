// DLPack's types: the official header, plus what a copy older than 1.3 lacks.
// All copies share one include guard, so the first one included is the one in force.
#pragma once

#include <cstdint>

#include "config.h"

#ifndef DLPACK_DLPACK_H_
#if __has_include(<dlpack/dlpack.h>)
#include <dlpack/dlpack.h>
#elif __has_include(<ATen/dlpack.h>)
#include <ATen/dlpack.h>
#else
#error "dlx needs DLPack's header: add the flags from `python -m torch_dlpack_ext includes`"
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
struct DLPackExchangeAPIHeader {
  DLPackVersion version;
  DLPackExchangeAPIHeader* prev_api;
};

struct DLPackExchangeAPI {
  DLPackExchangeAPIHeader header;
  int (*managed_tensor_allocator)(DLTensor*, DLManagedTensorVersioned**, void*,
                                  void (*)(void*, const char*, const char*));
  int (*managed_tensor_from_py_object_no_sync)(void*, DLManagedTensorVersioned**);
  int (*managed_tensor_to_py_object_no_sync)(DLManagedTensorVersioned*, void**);
  int (*dltensor_from_py_object_no_sync)(void*, DLTensor*);
  int (*current_work_stream)(DLDeviceType, int32_t, void**);
};
#endif
}
#endif

DLX_BEGIN_NAMESPACE

// The version that the kit writes, whichever header is in force.
inline constexpr DLPackVersion kVersion{1, 3};

// Bits of DLManagedTensorVersioned::flags.
inline constexpr uint64_t kReadOnly = 1;
inline constexpr uint64_t kCopied = 2;
inline constexpr uint64_t kPadded = 4;

DLX_END_NAMESPACE
