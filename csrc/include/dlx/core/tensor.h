// Sole ownership of a managed tensor of either format.
#pragma once

#include <utility>

#include "abi.h"
#include "block.h"
#include "error.h"
#include "temporary.h"
#include "view.h"

DLX_BEGIN_NAMESPACE

namespace detail {

[[noreturn]] DLX_COLD inline void fail_version(DLPackVersion version) {
  fail(ErrorKind::kBuffer, "the tensor has DLPack version ", version.major, ".", version.minor,
       "; ask its producer for version ", kVersion.major, ".x");
}

}  // namespace detail

// Owns a managed tensor, and calls its deleter once. It can be moved, but not copied.
class Tensor {
 public:
  Tensor() noexcept = default;
  Tensor(Tensor&& other) noexcept
      : managed_(std::exchange(other.managed_, nullptr)), format_(other.format_) {}
  Tensor& operator=(Tensor&& other) noexcept {
    Tensor taken(std::move(other));
    std::swap(managed_, taken.managed_);
    std::swap(format_, taken.format_);
    return *this;
  }
  Tensor(const Tensor&) = delete;
  Tensor& operator=(const Tensor&) = delete;
  DLX_INLINE ~Tensor() {
    if (managed_ == nullptr) return;
    if (format_ == Format::kVersioned) {
      call_deleter(versioned());
    } else {
      call_deleter(legacy());
    }
  }

  // Takes ownership even when it throws: another major version is released, then refused.
  // NULL gives an empty Tensor.
  DLX_INLINE static Tensor adopt(DLManagedTensorVersioned* managed) {
    Tensor tensor(managed, Format::kVersioned);
    if (DLX_UNLIKELY(managed != nullptr && managed->version.major != kVersion.major)) {
      detail::fail_version(managed->version);
    }
    return tensor;
  }
  static Tensor adopt(DLManagedTensor* managed) noexcept { return {managed, Format::kLegacy}; }

  explicit operator bool() const noexcept { return managed_ != nullptr; }
  Format format() const noexcept { return format_; }

  // A view of a temporary Tensor dies with it, so keeping one draws a warning.
  DLX_INLINE View view() const& { return as<View>(); }
  DLX_INLINE ValidView valid_view() const& { return as<ValidView>(); }
  DLX_INLINE detail::TemporaryView<View> view() const&& {
    return as<detail::TemporaryView<View>>();
  }
  DLX_INLINE detail::TemporaryView<ValidView> valid_view() const&& {
    return as<detail::TemporaryView<ValidView>>();
  }

  // Both give ownership to the caller, and NULL when empty. Only a change of format allocates
  // or throws; the Tensor keeps what it has if it is refused, and frees it if memory runs out.
  DLX_INLINE DLManagedTensorVersioned* release() {
    if (DLX_UNLIKELY(managed_ != nullptr && format_ != Format::kVersioned)) return rewrap();
    return static_cast<DLManagedTensorVersioned*>(std::exchange(managed_, nullptr));
  }
  DLManagedTensor* release_legacy();

 private:
  Tensor(void* managed, Format format) noexcept : managed_(managed), format_(format) {}

  DLManagedTensorVersioned* versioned() const noexcept {
    return static_cast<DLManagedTensorVersioned*>(managed_);
  }
  DLManagedTensor* legacy() const noexcept { return static_cast<DLManagedTensor*>(managed_); }

  template <class Kind>
  DLX_INLINE Kind as() const {
    if (DLX_UNLIKELY(managed_ == nullptr)) {
      fail(ErrorKind::kValue, "the dlx::Tensor is empty; it was moved from or released");
    }
    const bool old = format_ == Format::kLegacy;
    return Kind(old ? legacy()->dl_tensor : versioned()->dl_tensor, old ? 0 : versioned()->flags);
  }

  template <class Managed>
  static void call_deleter(Managed* managed) noexcept {
    if (managed->deleter != nullptr) managed->deleter(managed);
  }

  DLManagedTensorVersioned* rewrap();

  void* managed_ = nullptr;
  Format format_ = Format::kVersioned;
};

// Moves this tensor into a new versioned block.
DLX_NOINLINE inline DLManagedTensorVersioned* Tensor::rewrap() {
  const DLTensor described = view().raw();
  Tensor owner(std::move(*this));
  auto* block = Block<Tensor>::create(
      std::move(owner), described.strides == nullptr ? static_cast<size_t>(described.ndim) : 0);
  block->versioned.dl_tensor = described;
  block->complete_strides();
  return &block->versioned;
}

inline DLManagedTensor* Tensor::release_legacy() {
  if (managed_ == nullptr || format_ == Format::kLegacy) {
    return static_cast<DLManagedTensor*>(std::exchange(managed_, nullptr));
  }
  detail::check_legacy_flags(versioned()->flags);
  return static_cast<Block<Tensor>*>(rewrap()->manager_ctx)->become_legacy();
}

DLX_END_NAMESPACE
