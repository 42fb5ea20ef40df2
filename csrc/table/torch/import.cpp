#include "import.h"

#include <memory>
#include <utility>

#include "aten_path.h"
#include "devices.h"
#include "dtypes.h"
#include "errors.h"
#include "own/allocation.h"
#include "own/flat_release.h"
#include "own/pin.h"
#include "own/read_only.h"

namespace torch_dlpack_ext {
namespace {

// The context of a storage between alias() and adopt().
char awaiting_owner;

template <class Managed>
void delete_imported(void* managed) {
  const auto release = [](void* owner) noexcept {
    auto* tensor = static_cast<Managed*>(owner);
    if (tensor->deleter != nullptr) tensor->deleter(tensor);
  };
  FlatRelease::of_this_thread().run(release, managed);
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

DLX_INLINE at::Tensor alias_on(c10::Device device, const dlx::ValidView& view,
                               c10::ScalarType dtype, bool is_read_only) {
  void* data = const_cast<void*>(view.data<const void>());
  const int64_t bytes = view.footprint().bytes_after;
  if (DLX_UNLIKELY(is_read_only) && can_copy_on_write(view.device()) && bytes != 0) {
    return tensor_on(c10::make_intrusive<ReadOnlyStorage>(bytes, data), view.raw(), dtype);
  }
  if (!device.is_cpu()) {
    Devices::start_backend(device.type());
    if (StoragePtr lent = Allocation::borrow(data, bytes, device)) {
      return tensor_on(std::move(lent), view.raw(), dtype);
    }
  }
  if (DLX_UNLIKELY(!Devices::is_tuned(device.type()))) {
    return alias_through_aten(view, device, dtype);
  }
  return tensor_on(c10::make_intrusive<c10::StorageImpl>(
                       c10::StorageImpl::use_byte_size_t(), bytes, unowned(data, device),
                       /*allocator=*/nullptr, /*resizable=*/false),
                   view.raw(), dtype);
}

template <class Managed>
DLX_INLINE void give_to(c10::StorageImpl& storage, Managed* managed) noexcept {
  c10::DataPtr& memory = memory_of(storage);
  const bool is_ordinary = memory.get_context() == &awaiting_owner;
  c10::DataPtr& owner = is_ordinary ? memory : static_cast<ImportedStorage&>(storage).producer;
  auto&& context = owner.move_context();
  context = std::unique_ptr<void, c10::DeleterFnPtr>(managed, delete_imported<Managed>);
}

}  // namespace

void initialize_imports() {
  Pin::allow(delete_imported<DLManagedTensorVersioned>);
  Pin::allow(delete_imported<DLManagedTensor>);
}

at::Tensor alias(const dlx::ValidView& view, bool is_read_only) {
  const c10::ScalarType dtype = DTypes::to_torch(view.dtype(), view.flags());
  try {
    const c10::Device device = Devices::to_torch(view.device());
    dlx::libtorch::check_importable(view);
    return alias_on(device, view, dtype, is_read_only);
  } catch (...) {
    rethrow_as_refusal("import the tensor");
  }
}

dlx::python::Ref to_python(at::Tensor tensor) {
  try {
    return dlx::python::checked(wrap_new(std::move(tensor)));
  } catch (const c10::Error&) {
    // Where Python is out of memory, recent versions throw on top of the MemoryError.
    if (PyErr_Occurred() != nullptr) throw dlx::python::PythonError();
    throw;
  }
}

// NOLINTNEXTLINE(bugprone-exception-escape): only a change of format can throw
void adopt(PyObject* object, dlx::Tensor source) noexcept {
  c10::StorageImpl& storage = *storage_of(*unwrap(object).unsafeGetTensorImpl());
  if (source.format() == dlx::Format::kLegacy) return give_to(storage, source.release_legacy());
  DLManagedTensorVersioned* managed = source.release();
  if (!Allocation::hand_over(*managed, storage)) give_to(storage, managed);
}

}  // namespace torch_dlpack_ext
