// What an export or an allocation of ours owns, and how it is recognised when it comes back.
// See "Ownership" in docs/architecture.md.
#pragma once

#include "../compat.h"

#include <cstdint>
#include <utility>

#include <dlx/builder.h>
#include <dlx/python/lifetime.h>

#include "../claim.h"
#include "block_pool.h"
#include "flat_release.h"

namespace torch_dlpack_ext {

using StoragePtr = c10::intrusive_ptr<c10::StorageImpl>;

// The storage rather than the at::Tensor: a tensor can be pointed at other memory, and from torch
// 2.10 its second reference takes the GIL. Destroyed on any thread, at any time.
class StorageHold {
 public:
  struct Export {
    c10::StorageImpl& storage;
    PyObject* source;
    Claim::Role role;
  };

  StorageHold() noexcept = default;
  // With no claim, so it needs no GIL.
  DLX_INLINE explicit StorageHold(StoragePtr storage) noexcept
      : storage_(std::move(storage)), base_(data_of(*storage_)) {}
  // The other constructors need the GIL.
  DLX_INLINE explicit StorageHold(const Export& of)
      : storage_(StoragePtr::reclaim_copy(&of.storage)),
        base_(data_of(of.storage)),
        claim_(Claim::create(of.source, of.role, of.storage)) {}
  // A second hold on the memory of `other`.
  StorageHold(const StorageHold& other, Claim::Role role)
      : storage_(other.storage_),
        base_(other.base_),
        claim_(other.claim_ != nullptr ? other.claim_->copy(role, /*with_pin=*/true) : nullptr) {}
  StorageHold(StorageHold&& other) noexcept
      : storage_(std::move(other.storage_)),
        base_(other.base_),
        claim_(std::exchange(other.claim_, nullptr)) {}
  DLX_INLINE ~StorageHold() {
    if (claim_ != nullptr) {
      release_claimed();
    } else if (storage_ && DLX_UNLIKELY(dlx::python::ShutdownGuard::is_closing() ||
                                        compat::release_may_enter_python(storage_))) {
      release_storage(storage_.release());
    }
  }

  // Empty for a FakeTensor.
  const StoragePtr& storage() const noexcept { return storage_; }
  // NULL for an allocation that is not pinned.
  Claim* claim() const noexcept { return claim_; }

  // An allocation's storage can move only once it is a tensor's, so it is pinned when it first
  // comes back. Needs the GIL.
  DLX_INLINE void pin_allocation() {
    if (claim_ == nullptr) Claim::create_once(claim_, *storage_);
  }

  // Whether the storage has been given other memory since the hold was taken.
  bool has_moved() const noexcept { return data_of(*storage_) != base_; }
  bool is_pinned() const noexcept { return claim_ != nullptr && claim_->pin != 0; }

  // The usual end, in which the thread has the GIL and nothing dies. False, with nothing done, for
  // any other. There must be a claim, and after true there is nothing left to destroy.
  DLX_INLINE bool release_beside_source() noexcept {
    // Joined in one condition, these tests become jumps that are taken in the usual case with g++.
    if (DLX_UNLIKELY(dlx::python::ShutdownGuard::is_closing())) return false;
    if (DLX_UNLIKELY(!compat::has_gil())) return false;
    if (DLX_UNLIKELY(storage_.use_count() == 1)) return false;
    const Pin pin = claim_->pin;
    PyObject* source = nullptr;
    {
      const GilStandIn locked;
      source = claim_->source;
      // A claim that has its source has no version counter of its own.
      if (DLX_UNLIKELY(source == nullptr)) return false;
      if (DLX_UNLIKELY(Py_REFCNT(source) == 1)) return false;
      if (DLX_UNLIKELY(claim_->link.has_value())) return false;
      claim_->end();
    }
    Py_DECREF(source);
    storage_.reset();
    Pins::settle(pin);
    return true;
  }

 private:
  DLX_INLINE static const void* data_of(c10::StorageImpl& storage) noexcept {
    return storage._mutable_data_ptr_no_checks().get();
  }

  // Once the process is ending, torch's allocators may be gone: leave the memory.
  static void release_storage(void* storage) noexcept {
    if (const dlx::python::ShutdownGuard alive; alive)
      StoragePtr::reclaim(static_cast<c10::StorageImpl*>(storage));
  }

  // The storage goes first, so that the claim can tell whether anything else has the memory.
  DLX_NOINLINE void release_claimed() noexcept {
    if (release_beside_source()) return;
    if (claim_->is_only_pin() && compat::has_gil() && !dlx::python::ShutdownGuard::is_closing()) {
      return Claim::finish(claim_);
    }
    release_flat(release_storage, storage_.release());
    release_flat(Claim::release, claim_);
  }

  // In this order, the atomic step on the storage's count has no stores of the claim's to wait for.
  StoragePtr storage_;
  const void* base_ = nullptr;
  Claim* claim_ = nullptr;
};

using Block = dlx::Block<StorageHold>;

// The pool for callers that hold the GIL.
struct GilBlockPool : BlockPool {
#ifndef Py_GIL_DISABLED
  DLX_INLINE static void* allocate(size_t bytes, size_t /*alignment*/) {
    return allocate_serially(bytes);
  }
#endif
};

// The block behind `tensor`, if it is one of our live tensors or an unchanged copy of its struct.
// NULL also for a FakeTensor's, which holds nothing.
DLX_INLINE Block* find_own(const DLTensor& tensor) noexcept {
  const uintptr_t address = reinterpret_cast<uintptr_t>(tensor.shape) - sizeof(Block);
  if (!BlockPool::is_live(address)) return nullptr;
  auto* block = reinterpret_cast<Block*>(address);
  const DLTensor& own = block->tensor();
  const bool unchanged = own.data == tensor.data && own.byte_offset == tensor.byte_offset &&
                         own.ndim == tensor.ndim && own.strides == tensor.strides &&
                         dlx::same(own.dtype, tensor.dtype) && dlx::same(own.device, tensor.device);
  return unchanged && block->owner.storage() ? block : nullptr;
}

}  // namespace torch_dlpack_ext
