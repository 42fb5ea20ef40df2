// A torch tensor as a DLTensor that tells its values exactly, or a refusal.
#pragma once

#include "compat.h"

#include <cstdint>

#include <dlx/layout.h>

#include "devices.h"
#include "dtypes.h"
#include "errors.h"

namespace torch_dlpack_ext {

enum class Access : uint8_t {
  kWrite,
  kRead,  // leaves a copy-on-write tensor shared
  kCopy,  // as kRead, for a copy that torch makes, which resolves the sign bits
};

// By the real type: isinstance() would believe a faked __class__.
DLX_INLINE bool is_tensor(PyObject* object) noexcept {
  auto* tensor_type = reinterpret_cast<PyTypeObject*>(THPVariableClass);
  PyTypeObject* type = Py_TYPE(object);
  // One test for Tensor, Parameter and other direct subclasses, so none is the slower branch.
  return ((type == tensor_type) | (type->tp_base == tensor_type)) != 0 ||
         PyType_IsSubtype(type, tensor_type) != 0;
}

// `object` must be a tensor.
DLX_INLINE const at::Tensor& unwrap(PyObject* object) noexcept {
  return reinterpret_cast<const compat::TensorObject*>(object)->tensor();
}

class Describer {
 public:
  static void initialize();

  // Fills `out`, whose shape and strides point into the tensor, and returns the storage: NULL for
  // a FakeTensor. Needs the GIL.
  DLX_INLINE static c10::StorageImpl* describe(PyObject* object, DLTensor& out,
                                               Access access = Access::kWrite) {
    if (DLX_UNLIKELY(!is_tensor(object))) {
      dlx::fail(dlx::ErrorKind::kType, "expected a torch.Tensor, got ", Py_TYPE(object)->tp_name,
                "; convert it first");
    }
    try {
      const c10::TensorImpl& impl = *unwrap(object).unsafeGetTensorImpl();
      const uint64_t keys = impl.key_set().raw_repr() & ~harmless_keys_;
      c10::StorageImpl* storage = impl.unsafe_storage().unsafeGetStorageImpl();
      if (DLX_UNLIKELY((keys != tuned_cpu_keys_ && keys != tuned_gpu_keys_) || storage == nullptr ||
                       Fields::has_custom_layout(impl) || access != Access::kWrite)) {
        return describe_special(object, out, access);
      }
      const auto& extents = impl.*Fields::kExtents;
      const Geometry geometry{extents.sizes_data(), extents.strides_data(),
                              extents.size(),       impl.*Fields::kElements,
                              impl.*Fields::kOffset, Fields::is_contiguous(impl)};
      const DTypes::Entry& dtype = DTypes::of(c10::typeMetaToScalarType(impl.dtype()));
      set_layout(geometry, dtype, out);
      out.device = keys == tuned_cpu_keys_
                       ? dlx::kCpu
                       : DLDevice{Devices::gpu_type(), (*(impl.*Fields::kDevice)).index()};
      void* base = storage->mutable_data();
      out.data = first_element(geometry, dtype, base, storage->nbytes());
      return storage;
    } catch (...) {
      rethrow_as(dlx::ErrorKind::kBuffer, "give the tensor's memory");
    }
  }

 private:
  struct Geometry {
    const int64_t* shape;
    const int64_t* strides;
    size_t rank;
    int64_t elements;
    int64_t offset;
    bool known_contiguous;
  };

  // Names TensorImpl's protected members, so that its accessors' common test is made only once.
  struct Fields : c10::TensorImpl {
    static constexpr auto kExtents = &Fields::sizes_and_strides_;
    static constexpr auto kElements = &Fields::numel_;
    static constexpr auto kOffset = &Fields::storage_offset_;
    static constexpr auto kDevice = &Fields::device_opt_;

    DLX_INLINE static bool has_custom_layout(const c10::TensorImpl& impl) {
      return (impl.*&Fields::matches_policy)(SizesStridesPolicy::CustomStrides);
    }
    DLX_INLINE static bool is_contiguous(const c10::TensorImpl& impl) {
      return !impl.has_symbolic_sizes_strides() &&
             impl.is_contiguous_default(c10::MemoryFormat::Contiguous);
    }
  };

  DLX_INLINE static void set_layout(const Geometry& geometry, const DTypes::Entry& dtype,
                                    DLTensor& out) {
    dlx::detail::check_rank(static_cast<int64_t>(geometry.rank));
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
    dlx::detail::Reach reach{0, geometry.elements};
    if (!geometry.known_contiguous) {
      reach = dlx::detail::measure_reach(geometry.shape, geometry.strides,
                                         static_cast<int32_t>(geometry.rank));
    }
    int64_t end = 0;
    if (DLX_UNLIKELY(base == nullptr || reach.before > geometry.offset ||
                     !dlx::detail::add(geometry.offset, reach.after, end) ||
                     !dlx::detail::multiply(end, dtype.itemsize, end) ||
                     static_cast<size_t>(end) > storage_bytes)) {
      refuse("the tensor's storage has ", base == nullptr ? 0 : storage_bytes,
             " bytes, too few for the view; it was freed or shrunk (as FSDP does between uses),"
             " so restore it first");
    }
    return static_cast<char*>(base) + geometry.offset * dtype.itemsize;
  }

  DLX_NOINLINE static c10::StorageImpl* describe_special(PyObject* object, DLTensor& out,
                                                         Access access);

  // Dispatch keys that leave a tensor's values as they lie in memory.
  static inline uint64_t harmless_keys_ = 0;
  // All other keys of a tuned tensor. No tensor has the initial value.
  static inline uint64_t tuned_cpu_keys_ = ~uint64_t{0};
  static inline uint64_t tuned_gpu_keys_ = ~uint64_t{0};
};

}  // namespace torch_dlpack_ext
