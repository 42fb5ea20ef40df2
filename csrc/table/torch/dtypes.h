// The one dtype table, for both directions.
#pragma once

#include "errors.h"
#include "internals.h"

#include <cstdint>

#include <dlx/core/dtype.h>

namespace torch_dlpack_ext {

class DTypes {
 public:
  struct Entry {
    DLDataType dlpack;
    uint32_t itemsize;  // 0 where DLPack has no code
  };

  static void initialize();

  DLX_INLINE static const Entry& of(c10::ScalarType type) {
    const Entry& entry = by_torch_[static_cast<uint8_t>(type)];
    if (DLX_UNLIKELY(entry.itemsize == 0)) {
      refuse("dtype ", c10::toString(type), " has no DLPack code; use view(torch.uint8)");
    }
    return entry;
  }

  DLX_INLINE static c10::ScalarType to_torch(DLDataType dtype, uint64_t flags) {
    const c10::ScalarType type = slot(dtype);
    const Entry& entry = by_torch_[static_cast<uint8_t>(type)];
    if (DLX_UNLIKELY(!dlx::same(entry.dlpack, dtype))) {
      refuse("this torch has no dtype for ", dlx::to_string(dtype), "; convert it or pass bytes");
    }
    if (DLX_UNLIKELY(dtype.bits < 8 && (flags & dlx::kPadded) != 0)) {
      refuse("torch cannot hold padded ", dlx::to_string(dtype), "; pack it or pass bytes");
    }
    return type;
  }

 private:
  // Any dtype may be looked up; one that is not in the table finds an entry that differs.
  DLX_INLINE static c10::ScalarType& slot(DLDataType dtype) noexcept {
    return by_dlpack_[dtype.code % 32][dtype.bits / 8];
  }

  static inline Entry by_torch_[256];
  static inline c10::ScalarType by_dlpack_[32][32];
};

}  // namespace torch_dlpack_ext
