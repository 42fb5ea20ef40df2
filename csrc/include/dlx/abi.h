// DLPack's types: the official header if there is one, plus what a copy older than 1.3 lacks.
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

// What code that includes the official header after ours would otherwise miss.
#if defined(DLX_OWN_DLPACK_TYPES) && !defined(DLPACK_MAJOR_VERSION)
#define DLPACK_MAJOR_VERSION 1
#define DLPACK_MINOR_VERSION 3
#define DLPACK_FLAG_BITMASK_READ_ONLY 1UL
#define DLPACK_FLAG_BITMASK_IS_COPIED 2UL
#define DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED 4UL
#endif

DLX_BEGIN_NAMESPACE

// The version that the kit writes, whichever header is in force.
inline constexpr DLPackVersion kVersion{1, 3};

// A bit of DLManagedTensorVersioned::flags: the consumer must not write.
inline constexpr uint64_t kReadOnly = 1;
// The flag of a copy that the consumer has to itself.
inline constexpr uint64_t kCopied = 2;
// The flag of a type below 8 bits that takes a whole byte for each element.
inline constexpr uint64_t kPadded = 4;

DLX_END_NAMESPACE
