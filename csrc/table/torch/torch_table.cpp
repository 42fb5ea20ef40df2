#include "torch_table.h"

#include <atomic>
#include <utility>

#include <dlx/python/producer.h>

#include "allocate.h"
#include "current_stream.h"
#include "describe.h"
#include "export.h"
#include "import.h"
#include "tvm_ffi_watch.h"

namespace torch_dlpack_ext {
namespace {

struct TorchProducer : dlx::python::ProducerBase {
  // Torch's __dlpack__ would export much of what we refuse, with wrong values.
  static constexpr bool kRefusalsAreFinal = true;

  DLX_INLINE static void borrow(PyObject* object, DLTensor& out) { borrow_tensor(object, out); }
  DLX_INLINE static void borrow_read_only(PyObject* object, DLTensor& out) {
    borrow_tensor_read_only(object, out);
  }
  DLX_INLINE static dlx::Tensor export_tensor(PyObject* object) {
    TvmFfiWatch::look();
    return torch_dlpack_ext::export_tensor(object);
  }
  static dlx::Tensor export_read_only(PyObject* object) {
    return torch_dlpack_ext::export_tensor(object, Access::kRead);
  }
  // As torch's in-place operators do, it leaves the version to an operator that is running.
  DLX_INLINE static void note_write(PyObject* object) {
    c10::TensorImpl& impl = *unwrap(object).unsafeGetTensorImpl();
    if (impl.version_counter().enabled() &&
        !LocalKeys().get().excluded_.has(c10::DispatchKey::ADInplaceOrView)) {
      impl.bump_version();
    }
  }
  static dlx::python::Ref wrap(const dlx::ValidView& view) {
    return to_python(alias(view, view.is_read_only()));
  }
  static void adopt(PyObject* object, dlx::Tensor source) noexcept {
    torch_dlpack_ext::adopt(object, std::move(source));
  }
  static dlx::Tensor allocate(const DLTensor& prototype) {
    return torch_dlpack_ext::allocate(prototype);
  }
  static void* current_stream(DLDevice device) { return torch_dlpack_ext::current_stream(device); }
};

}  // namespace

void initialize() {
  static std::atomic<bool> done{false};
  if (done.load()) return;
  published_table = table().raw();
  Devices::initialize();
  DTypes::initialize();
  Describer::initialize();
  Pin::initialize();
  initialize_imports();
  dlx::python::ShutdownGuard::watch_shutdown();
  done.store(true);
}

dlx::python::Table table() noexcept {
  return dlx::python::Table(&dlx::python::kTable<TorchProducer>);
}

dlx::python::Ref table_capsule() { return dlx::python::table_capsule<TorchProducer>(); }

}  // namespace torch_dlpack_ext

int64_t TorchDLPackExchangeAPIPtr() {
  const dlx::python::GilLock locked;
  try {
    torch_dlpack_ext::initialize();
  } catch (const std::exception&) {
    return 0;
  }
  return reinterpret_cast<intptr_t>(torch_dlpack_ext::table().raw());
}
