// TensorImpl's protected members, for the hot paths: its public accessors and setters each repeat
// tests that we have made once.
#pragma once

#include "compat.h"

namespace torch_dlpack_ext {

// Never instantiated. A derived class may name the members, so the compiler checks every use.
struct Fields : c10::TensorImpl {
  static constexpr auto kExtents = &Fields::sizes_and_strides_;
  static constexpr auto kElements = &Fields::numel_;
  static constexpr auto kOffset = &Fields::storage_offset_;
  static constexpr auto kDevice = &Fields::device_opt_;

  DLX_INLINE static bool has_custom_layout(const c10::TensorImpl& impl) {
    return (impl.*&Fields::matches_policy)(SizesStridesPolicy::CustomStrides);
  }

  DLX_INLINE static bool is_row_major(const c10::TensorImpl& impl) {
    return !impl.has_symbolic_sizes_strides() &&
           impl.is_contiguous_default(c10::MemoryFormat::Contiguous);
  }

  DLX_INLINE static void refresh_layout_flags(c10::TensorImpl& impl) {
    (impl.*&Fields::refresh_contiguous)();
  }
};

// NULL for a tensor that autograd has never touched.
DLX_INLINE const c10::AutogradMetaInterface* autograd_state_of(const c10::TensorImpl& impl);

// An explicit instantiation may name a private member, and the compiler still checks its use.
template <auto kMember>
struct AutogradAccess {
  friend const c10::AutogradMetaInterface* autograd_state_of(const c10::TensorImpl& impl) {
    return (impl.*kMember).get();
  }
};
template struct AutogradAccess<&c10::TensorImpl::autograd_meta_>;

}  // namespace torch_dlpack_ext
