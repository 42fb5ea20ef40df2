// Views of a temporary owner. They work within their statement, and draw a warning once kept.
//
// g++ has no attribute for lifetimes. So whatever only a kept one can do is marked deprecated:
// becoming a plain view, and being used by name.
#pragma once

#include <cstddef>

#include "view.h"

#define DLX_UNLESS_KEPT(name)                                       \
  DLX_INLINE decltype(auto) name() const&& { return Base::name(); } \
  DLX_DANGLES decltype(auto) name() const& { return Base::name(); }

DLX_BEGIN_NAMESPACE
namespace detail {
// NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): that is how it works

// The kit's own templates take one by name, through std::size() and its like. Compilers do not warn
// inside those.
struct TemporaryExtents : Extents, DiesWithStatement {
  explicit TemporaryExtents(const Extents& values) noexcept : Extents(values) {}

  const int64_t* data() const&& noexcept { return Extents::data(); }
  size_t size() const&& noexcept { return Extents::size(); }
  const int64_t* begin() const&& noexcept { return Extents::begin(); }
  int64_t operator[](size_t axis) const&& noexcept { return Extents::operator[](axis); }

  DLX_DANGLES const int64_t* data() const& noexcept { return Extents::data(); }
  DLX_DANGLES size_t size() const& noexcept { return Extents::size(); }
  DLX_DANGLES const int64_t* begin() const& noexcept { return Extents::begin(); }
  DLX_DANGLES int64_t operator[](size_t axis) const& noexcept { return Extents::operator[](axis); }
};

template <class Base>
struct TemporaryView : Base, DiesWithStatement {
  DLX_INLINE TemporaryView(const DLTensor& tensor, uint64_t flags) : Base(tensor, flags) {}

  TemporaryExtents shape() const&& noexcept { return TemporaryExtents(Base::shape()); }
  TemporaryExtents strides() const&& noexcept { return TemporaryExtents(Base::strides()); }
  int64_t size(int32_t axis) const&& { return Base::size(axis); }
  int64_t stride(int32_t axis) const&& { return Base::stride(axis); }
  template <class T>
  T* data() const&& {
    return Base::template data<T>();
  }

  DLX_DANGLES Extents shape() const& noexcept { return Base::shape(); }
  DLX_DANGLES Extents strides() const& noexcept { return Base::strides(); }
  DLX_DANGLES int64_t size(int32_t axis) const& { return Base::size(axis); }
  DLX_DANGLES int64_t stride(int32_t axis) const& { return Base::stride(axis); }
  template <class T>
  DLX_DANGLES T* data() const& {
    return Base::template data<T>();
  }

  DLX_UNLESS_KEPT(raw)
  DLX_UNLESS_KEPT(rank)
  DLX_UNLESS_KEPT(dtype)
  DLX_UNLESS_KEPT(device)
  DLX_UNLESS_KEPT(address)
  DLX_UNLESS_KEPT(element_count)
  DLX_UNLESS_KEPT(byte_count)
  DLX_UNLESS_KEPT(is_contiguous)
};

// NOLINTEND(bugprone-derived-method-shadowing-base-method)
}  // namespace detail
DLX_END_NAMESPACE

#undef DLX_UNLESS_KEPT
