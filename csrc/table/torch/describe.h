// A torch tensor as a DLTensor that tells its values exactly, or a refusal.
#pragma once

#include "internals.h"

#include <c10/util/safe_numerics.h>

#include <cstdint>

#include <dlx/core/layout.h>

#include "devices.h"
#include "dtypes.h"
#include "errors.h"

namespace torch_dlpack_ext {

enum class Access : uint8_t {
  kWrite,
  kRead,  // leaves a copy-on-write tensor shared
  kCopy,  // as kRead, for a copy that torch makes, which resolves the sign bits
};

// By the real type: isinstance() would believe a faked __class__. A type with Tensor's layout has
// it on its chain of first bases.
DLX_INLINE bool is_tensor(PyObject* object) noexcept {
  const PyTypeObject* type = Py_TYPE(object);
  while (type != reinterpret_cast<PyTypeObject*>(THPVariableClass)) {
    type = type->tp_base;
    if (DLX_UNLIKELY(type == nullptr)) return false;
  }
  return true;
}

// Whether a write would first give the storage memory of its own.
DLX_INLINE bool is_copy_on_write(c10::StorageImpl& storage) noexcept {
  return compat::kHasMaterializers ? compat::has_materializer(storage) : is_lazy_clone(storage);
}

// Leaves a copy-on-write storage shared.
DLX_INLINE const void* readable_data(const c10::StorageImpl& storage) {
  try {
    return storage.data();
  } catch (...) {
    rethrow_as_stale();
  }
}

// Materialises a copy-on-write storage.
DLX_INLINE void* writable_data(c10::StorageImpl& storage) {
  try {
    return storage.mutable_data();
  } catch (...) {
    // This throws a more exact error if the memory cannot even be read.
    readable_data(storage);
    rethrow_as_refusal("give the tensor's memory");
  }
}

// Each function needs the GIL. Shape and strides of a description point into the tensor.
class Describer {
 public:
  static void initialize();

  // The impl of a dense CPU or GPU tensor with nothing special about it, else NULL.
  DLX_INLINE static const c10::TensorImpl* find_tuned(PyObject* object) noexcept {
    if (DLX_UNLIKELY(!is_tensor(object))) return nullptr;
    const c10::TensorImpl* impl = unwrap(object).unsafeGetTensorImpl();
    const uint64_t keys = impl->key_set().raw_repr() & ~harmless_keys_;
    if (DLX_UNLIKELY((keys != tuned_cpu_keys_ && keys != tuned_gpu_keys_) ||
                     storage_of(*impl) == nullptr || Fields::has_custom_layout(*impl) ||
                     (impl->*Fields::kExtents).size() > dlx::kMaxRank)) {
      return nullptr;
    }
    return impl;
  }

  // For a tensor from find_tuned(); `base` is from writable_data(). Makes no call that returns,
  // so that a caller's values stay in registers.
  DLX_INLINE static void describe_tuned(const c10::TensorImpl& impl, void* base, DLTensor& out) {
    const auto& extents = impl.*Fields::kExtents;
    const Geometry geometry{extents.sizes_data(),  extents.strides_data(),
                            extents.size(),        impl.*Fields::kElements,
                            impl.*Fields::kOffset, Fields::is_row_major(impl)};
    const DTypes::Entry& dtype = DTypes::of(c10::typeMetaToScalarType(impl.dtype()));
    // NOLINTNEXTLINE(bugprone-unchecked-optional-access): a tensor with storage has a device
    const c10::Device device = *(impl.*Fields::kDevice);
    void* data = first_element(geometry, dtype, base, storage_of(impl)->nbytes());
    set_layout(geometry, dtype, out);
    out.data = data;
    out.device = device.is_cpu() ? dlx::kCpu : DLDevice{Devices::gpu_type(), device.index()};
  }

  // Whether all that is special about the tensor is in its Python class, autograd or autocast.
  DLX_INLINE static bool has_plain_keys(const c10::TensorImpl& impl, c10::DispatchKey backend) {
    return (impl.key_set().raw_repr() & ~harmless_keys_) == c10::DispatchKeySet(backend).raw_repr();
  }

  // Dispatch keys that leave a tensor's values as they lie in memory: autograd's and autocast's.
  static constexpr c10::DispatchKeySet kHarmlessKeys =
      c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::default_excluded_set;

  // For any object. Returns the storage: NULL for a FakeTensor.
  DLX_NOINLINE static c10::StorageImpl* describe(PyObject* object, DLTensor& out, Access access);

 private:
  struct Geometry {
    const int64_t* shape;
    const int64_t* strides;
    size_t rank;
    int64_t elements;
    int64_t offset;
    bool known_contiguous;
  };

  DLX_INLINE static void set_layout(const Geometry& geometry, const DTypes::Entry& dtype,
                                    DLTensor& out) {
    out.ndim = static_cast<int32_t>(geometry.rank);
    out.dtype = dtype.dlpack;
    out.shape = const_cast<int64_t*>(geometry.shape);
    out.strides = const_cast<int64_t*>(geometry.strides);
    out.byte_offset = 0;
  }

  // NULL where there are no elements. Refuses a view that its storage does not cover.
  DLX_INLINE static void* first_element(const Geometry& geometry, const DTypes::Entry& dtype,
                                        void* base, size_t storage_bytes) {
    if (DLX_UNLIKELY(geometry.elements == 0)) return nullptr;
    dlx::Reach reach{0, geometry.elements};
    if (!geometry.known_contiguous) {
      reach =
          dlx::measure_reach(geometry.shape, geometry.strides, static_cast<int32_t>(geometry.rank));
    }
    // Two values that are not negative cannot overflow the unsigned sum.
    uint64_t end = static_cast<uint64_t>(geometry.offset) + static_cast<uint64_t>(reach.after);
    // Joined in one condition, these tests cost a borrow about three more instructions with g++.
    if (DLX_UNLIKELY(base == nullptr)) refuse_short_storage(0);
    if (DLX_UNLIKELY(c10::mul_overflows(end, uint64_t{dtype.itemsize}, &end))) {
      refuse_short_storage(storage_bytes);
    }
    if (DLX_UNLIKELY(reach.before > geometry.offset || end > storage_bytes)) {
      refuse_short_storage(storage_bytes);
    }
    return static_cast<char*>(base) + geometry.offset * dtype.itemsize;
  }

  [[noreturn]] DLX_COLD static void refuse_short_storage(size_t bytes) {
    refuse("the tensor's storage has ", bytes,
           " bytes, too few for the view; it was freed or shrunk (as FSDP does between uses),"
           " so restore it first");
  }

  static c10::StorageImpl* describe_tensor(PyObject* object, DLTensor& out, Access access);

  // kHarmlessKeys, and that of named tensors.
  static inline uint64_t harmless_keys_ = 0;
  // All other keys of a tuned tensor. No tensor has the initial value.
  static inline uint64_t tuned_cpu_keys_ = ~uint64_t{0};
  static inline uint64_t tuned_gpu_keys_ = ~uint64_t{0};
};

}  // namespace torch_dlpack_ext
