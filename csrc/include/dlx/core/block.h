// One allocation per managed tensor: header, owner, shape, strides.
#pragma once

#include <cstddef>
#include <cstdint>
#include <new>
#include <utility>

#include "abi.h"
#include "error.h"
#include "layout.h"

DLX_BEGIN_NAMESPACE

// Which of DLPack's two managed structs.
enum class Format : uint8_t { kVersioned, kLegacy };

// Where blocks come from, unless you give a type of your own with these two functions.
// deallocate() may run on any thread.
struct HeapMemory {
  static void* allocate(size_t bytes, size_t alignment) {
    if (alignment <= __STDCPP_DEFAULT_NEW_ALIGNMENT__) return ::operator new(bytes);
    return ::operator new(bytes, std::align_val_t{alignment});
  }

  static void deallocate(void* memory, size_t alignment) noexcept {
    if (alignment <= __STDCPP_DEFAULT_NEW_ALIGNMENT__) {
      ::operator delete(memory);
    } else {
      ::operator delete(memory, std::align_val_t{alignment});
    }
  }
};

namespace detail {

// The legacy struct has no flags, so it may not stand for a tensor whose flags change its meaning.
inline void check_legacy_flags(uint64_t flags) {
  if (DLX_UNLIKELY((flags & (kReadOnly | kPadded)) != 0)) {
    fail(ErrorKind::kBuffer, "a legacy DLPack tensor cannot be marked ",
         (flags & kReadOnly) != 0 ? "read-only" : "padded",
         "; ask for max_version=(1, 0) or later");
  }
}

}  // namespace detail

// What Builder makes: a managed tensor and its owner, which shape and strides follow in memory.
// Fill one yourself only where Builder's few stores and checks are too many.
template <class Owner>
struct Block {
  union {
    DLManagedTensorVersioned versioned;
    DLManagedTensor legacy;
  };
  Format format = Format::kVersioned;
  Owner owner;

  // A versioned block with room for `rank` sizes and strides, and an owner made in place from
  // `source`. The caller fills in dl_tensor, then calls copy_extents() or complete_strides(). Both
  // also set the version that the description needs.
  template <class Memory = HeapMemory, class Source>
  DLX_INLINE static Block* create(Source&& source, size_t rank) {
    void* memory = Memory::allocate(sizeof(Block) + 2 * sizeof(int64_t) * rank, alignof(Block));
    try {
      return new (memory)
          Block(std::forward<Source>(source), &deleter<Memory, DLManagedTensorVersioned>);
    } catch (...) {
      Memory::deallocate(memory, alignof(Block));
      throw;
    }
  }

  template <class Memory>
  DLX_INLINE void destroy() noexcept {
    this->~Block();
    Memory::deallocate(this, alignof(Block));
  }

  int64_t* extents() noexcept { return reinterpret_cast<int64_t*>(this + 1); }

  // Copies the shape and strides that the description points at into the block, and points it
  // there. Neither may be NULL, unless the rank is 0.
  DLX_INLINE void copy_extents() noexcept {
    DLTensor& described = versioned.dl_tensor;
    match_version();
    const int32_t rank = described.ndim;
    const int64_t* const shape = described.shape;
    const int64_t* const strides = described.strides;
    int64_t* const own = extents();
    described.shape = own;
    described.strides = own + rank;
    for (int32_t axis = 0; axis < rank; ++axis) {
      own[axis] = shape[axis];
      own[rank + axis] = strides[axis];
    }
  }

  // Writes row-major strides where the description has none, as version 1.2 and later require.
  DLX_INLINE void complete_strides() noexcept {
    DLTensor& described = versioned.dl_tensor;
    match_version();
    if (described.strides != nullptr) return;
    detail::fill_row_major(described.shape, described.ndim, extents() + described.ndim);
    described.strides = extents() + described.ndim;
  }

  const DLTensor& tensor() const noexcept {
    return format == Format::kVersioned ? versioned.dl_tensor : legacy.dl_tensor;
  }

  template <class Memory = HeapMemory>
  DLManagedTensor* become_legacy() noexcept {
    format = Format::kLegacy;
    const DLTensor described = versioned.dl_tensor;
    legacy = DLManagedTensor{described, this, &deleter<Memory, DLManagedTensor>};
    return &legacy;
  }

 private:
  DLX_INLINE void match_version() noexcept {
    const uint32_t minor = version_for(versioned.dl_tensor).minor;
    if (DLX_UNLIKELY(minor != kVersion.minor)) versioned.version.minor = minor;
  }

  template <class Source>
  DLX_INLINE Block(Source&& source, void (*release)(DLManagedTensorVersioned*))
      : owner(std::forward<Source>(source)) {
    versioned.version = kVersion;
    versioned.manager_ctx = this;
    versioned.deleter = release;
    versioned.flags = 0;
  }

  template <class Memory, class Managed>
  static void deleter(Managed* managed) noexcept {
    if (managed != nullptr) static_cast<Block*>(managed->manager_ctx)->template destroy<Memory>();
  }
};

DLX_END_NAMESPACE
