#include "import.h"

#include <utility>

#include "aten_path.h"
#include "describe.h"
#include "devices.h"
#include "dtypes.h"
#include "errors.h"
#include "link.h"
#include "own/flat_release.h"
#include "own/read_only.h"
#include "round_trip.h"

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

at::Tensor alias_through_aten(const dlx::ValidView& view, c10::Device device,
                              c10::ScalarType dtype) {
  at::Tensor tensor = aten::alias(view, device, dtype);
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  storage.set_data_ptr_noswap(
      unowned(storage.nbytes() == 0 ? nullptr : storage.mutable_data(), storage.device()));
  return tensor;
}

DLX_INLINE at::Tensor alias_foreign(const dlx::ValidView& view, c10::Device device,
                                    c10::ScalarType dtype) {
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
}

DLX_INLINE bool must_copy_on_write(const dlx::ValidView& view, const Block* own, Writes writes) {
  // A consumer may drop the flag when it hands a tensor back, so our own block is asked too.
  const bool is_own_marked = own != nullptr && own->format == dlx::Format::kVersioned &&
                             (own->versioned.flags & dlx::kReadOnly) != 0;
  const bool copies = writes == Writes::kShared
                          ? is_own_marked && is_copy_on_write(*own->owner.storage())
                          : writes == Writes::kCopied || is_own_marked || view.is_read_only();
  return DLX_UNLIKELY(copies) && view.footprint().elements != 0;
}

DLX_NOINLINE at::Tensor alias_read_only(const dlx::ValidView& view, Block* own, c10::Device device,
                                        c10::ScalarType dtype) {
  at::Tensor tensor =
      own != nullptr ? restore_apart(view, own->owner, dtype) : alias_foreign(view, device, dtype);
  make_copy_on_write(tensor);
  return tensor;
}

}  // namespace

void initialize_imports() {
  const GilStandIn locked;
  Pins::guard_for(delete_imported<DLManagedTensorVersioned>);
  Pins::guard_for(delete_imported<DLManagedTensor>);
}

void check_memory(const dlx::ValidView& view) {
  const Block* own = find_own(view.raw());
  if (own == nullptr || view.footprint().elements == 0) return;
  readable_data(*own->owner.storage());  // Refuses an old output of a CUDA graph.
  Links::check_memory(own->owner);
}

at::Tensor alias(const dlx::ValidView& view, Writes writes) {
  const c10::ScalarType dtype = DTypes::to_torch(view.dtype(), view.flags());
  if (const int32_t axis = find_reversed_axis(view, /*unused_too=*/true); DLX_UNLIKELY(axis >= 0)) {
    refuse("stride ", view.stride(axis), " on axis ", axis,
           " is negative, which torch cannot hold; pass a copy");
  }
  try {
    const c10::Device device = Devices::to_torch(view.device());
    if (!device.is_cpu()) Devices::start_backend(device.type());
    Block* own = find_own(view.raw());
    if (must_copy_on_write(view, own, writes)) return alias_read_only(view, own, device, dtype);
    return own != nullptr ? restore(view, own->owner, dtype) : alias_foreign(view, device, dtype);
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
  c10::StorageImpl* storage = storage_of(*unwrap(object).unsafeGetTensorImpl());
  if (DLX_UNLIKELY(is_copy_on_write(*storage))) {
    if (c10::StorageImpl* original = read_only_original(*storage)) storage = original;
  }
  c10::DataPtr& memory = storage->_mutable_data_ptr_no_checks();
  // A round trip of our own export holds its memory already, so `source` can be released.
  if (memory.get_context() != &awaiting_owner) return;
  memory = source.format() == dlx::Format::kVersioned
               ? c10::DataPtr(memory.get(), source.release(),
                              delete_imported<DLManagedTensorVersioned>, memory.device())
               : c10::DataPtr(memory.get(), source.release_legacy(),
                              delete_imported<DLManagedTensor>, memory.device());
}

}  // namespace torch_dlpack_ext
