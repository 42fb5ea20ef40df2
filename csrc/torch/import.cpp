#include "import.h"

#include <algorithm>
#include <utility>

#include "aten_path.h"
#include "describe.h"
#include "devices.h"
#include "dtypes.h"
#include "errors.h"
#include "fields.h"
#include "flat_release.h"
#include "source_link.h"

namespace torch_dlpack_ext {
namespace {

// The context of a storage between alias() and adopt().
char awaiting_owner;

template <class Managed>
void delete_imported(void* managed) {
  // NOLINTNEXTLINE(bugprone-exception-escape): the version was checked at the import
  release_flat([](void* owner) noexcept { dlx::Tensor::adopt(static_cast<Managed*>(owner)); },
               managed);
}

c10::DataPtr unowned(void* data, c10::Device device) {
  return {data, &awaiting_owner, nullptr, device};
}

// How many bytes into the held storage a view with elements starts.
DLX_INLINE uint64_t locate_in_storage(const dlx::ValidView& view, const StorageHold& hold) {
  const c10::StorageImpl& storage = *hold.storage();
  const uint64_t start = view.address() - reinterpret_cast<uintptr_t>(readable_data(storage));
  const auto bytes = static_cast<uint64_t>(view.footprint().bytes_after);
  if (DLX_UNLIKELY(hold.has_moved() || start > storage.nbytes() ||
                   bytes > storage.nbytes() - start)) {
    refuse_moved_storage();
  }
  return start;
}

// One of our own on its original storage. Undefined where it is imported as foreign memory is.
at::Tensor restore(const dlx::ValidView& view, const StorageHold& hold, c10::ScalarType dtype) {
  const StoragePtr& storage = hold.storage();
  if (!storage) return {};
  if (view.footprint().elements == 0) {
    if (storage->nbytes() == 0) return tensor_on(storage, view.raw(), dtype);
    // NULL data does not tell where the view began, and resize_() must not reach other elements.
    auto empty = c10::make_intrusive<c10::StorageImpl>(c10::StorageImpl::use_byte_size_t(), 0,
                                                       c10::DataPtr(nullptr, storage->device()),
                                                       storage->allocator(), storage->resizable());
    return tensor_on(std::move(empty), view.raw(), dtype);
  }
  const uint64_t start = locate_in_storage(view, hold);
  const uint32_t itemsize = DTypes::of(dtype).itemsize;
  if (DLX_UNLIKELY((start & (itemsize - 1)) != 0)) return {};
  const auto offset = static_cast<int64_t>(start / itemsize);
  return tensor_on(DLX_UNLIKELY(hold.source() != nullptr) ? storage_for_result(hold) : storage,
                   view.raw(), dtype, offset);
}

at::Tensor alias_through_aten(const dlx::ValidView& view, c10::Device device,
                              c10::ScalarType dtype) {
  at::Tensor tensor = aten::alias(view, device, dtype);
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  storage.set_data_ptr_noswap(
      unowned(storage.nbytes() == 0 ? nullptr : storage.mutable_data(), storage.device()));
  return tensor;
}

}  // namespace

void check_not_moved(const dlx::ValidView& view) {
  const StorageHold* hold = find_own(view.raw());
  if (hold != nullptr && hold->storage() && view.footprint().elements != 0) {
    locate_in_storage(view, *hold);
  }
}

at::Tensor tensor_on(StoragePtr storage, const DLTensor& layout, c10::ScalarType dtype,
                     int64_t offset) {
  const c10::Device device = storage->device();
  const c10::DispatchKeySet keys =
      device.is_cpu() ? c10::DispatchKeySet(c10::DispatchKey::CPU)
                      : c10::DispatchKeySet(c10::computeDispatchKey(dtype, c10::kStrided, device));
  auto impl = c10::make_intrusive<c10::TensorImpl, c10::UndefinedTensorImpl>(
      c10::Storage(std::move(storage)), keys, caffe2::TypeMeta::fromScalarType(dtype));
  auto& extents = (*impl).*Fields::kExtents;
  // Growing by a constant spares two calls of memset, and shrinking is free.
  if (extents.size() == 1) extents.resize(C10_SIZES_AND_STRIDES_MAX_INLINE_SIZE);
  extents.resize(static_cast<size_t>(layout.ndim));
  int64_t* const sizes = extents.sizes_data();
  int64_t* const strides = extents.strides_data();
  int64_t elements = 1;
  int64_t row_major_stride = 1;
  bool row_major = true;
  for (int32_t axis = layout.ndim - 1; axis >= 0; --axis) {
    const int64_t size = layout.shape[axis];
    const int64_t stride = layout.strides != nullptr ? layout.strides[axis] : row_major_stride;
    sizes[axis] = size;
    strides[axis] = stride;
    row_major &= stride == row_major_stride;
    elements *= size;
    row_major_stride *= std::max<int64_t>(size, 1);
  }
  (*impl).*Fields::kElements = elements;
  (*impl).*Fields::kOffset = offset;
  // A new impl is flagged row-major. Ranks 4 and 5 may be channels-last as well.
  if (!row_major || layout.ndim == 4 || layout.ndim == 5) Fields::refresh_layout_flags(*impl);
  return at::Tensor(std::move(impl));
}

at::Tensor alias(const dlx::ValidView& view) {
  const c10::ScalarType dtype = DTypes::to_torch(view.dtype(), view.flags());
  if (const int32_t axis = find_reversed_axis(view, /*unused_too=*/true); DLX_UNLIKELY(axis >= 0)) {
    refuse("stride ", view.raw().strides[axis], " on axis ", axis,
           " is negative, which torch cannot hold; pass a copy");
  }
  try {
    const c10::Device device = Devices::to_torch(view.device());
    if (!device.is_cpu()) Devices::start_backend(device.type());
    if (const StorageHold* hold = find_own(view.raw())) {
      if (at::Tensor own = restore(view, *hold, dtype); own.defined()) return own;
    }
    if (DLX_UNLIKELY(is_misaligned(view))) {
      refuse("the data is not aligned to the ", DTypes::of(dtype).itemsize, " bytes of ",
             dlx::to_string(view.dtype()), ", which crashes torch's kernels; pass a copy");
    }
    if (DLX_UNLIKELY(!Devices::is_tuned(device.type()))) {
      return alias_through_aten(view, device, dtype);
    }
    void* data = const_cast<void*>(view.data<const void>());
    return tensor_on(
        c10::make_intrusive<c10::StorageImpl>(c10::StorageImpl::use_byte_size_t(),
                                              view.footprint().bytes_after, unowned(data, device),
                                              /*allocator=*/nullptr, /*resizable=*/false),
        view.raw(), dtype);
  } catch (...) {
    rethrow_as_refusal("import the tensor");
  }
}

dlx::python::Ref to_python(at::Tensor tensor) {
  try {
    return dlx::python::checked(compat::wrap_new(std::move(tensor)));
  } catch (const c10::Error&) {
    // Where Python is out of memory, recent versions throw on top of the MemoryError.
    if (PyErr_Occurred() != nullptr) throw dlx::python::PythonError();
    throw;
  }
}

// NOLINTNEXTLINE(bugprone-exception-escape): only a change of format can throw
void adopt(PyObject* object, dlx::Tensor source) noexcept {
  c10::DataPtr& memory =
      storage_of(*unwrap(object).unsafeGetTensorImpl())->_mutable_data_ptr_no_checks();
  // A tensor on its original storage has no more use for `source`.
  if (memory.get_context() != &awaiting_owner) return;
  memory = source.format() == dlx::Format::kVersioned
               ? c10::DataPtr(memory.get(), source.release(),
                              delete_imported<DLManagedTensorVersioned>, memory.device())
               : c10::DataPtr(memory.get(), source.release_legacy(),
                              delete_imported<DLManagedTensor>, memory.device());
}

}  // namespace torch_dlpack_ext
