#include "torch_table.h"

#include <atomic>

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

  DLX_INLINE static void borrow(PyObject* object, DLTensor& out) {
    if (const c10::TensorImpl* impl = Describer::find_tuned(object)) {
      Describer::describe_tuned(*impl, writable_data(*storage_of(*impl)), out);
    } else {
      Describer::describe(object, out, Access::kWrite);
    }
  }
  // Leaves a copy-on-write tensor shared.
  DLX_INLINE static void borrow_read_only(PyObject* object, DLTensor& out) {
    if (const c10::TensorImpl* impl = Describer::find_tuned(object)) {
      Describer::describe_tuned(*impl, const_cast<void*>(readable_data(*storage_of(*impl))), out);
    } else {
      Describer::describe(object, out, Access::kRead);
    }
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
  static constexpr auto adopt = torch_dlpack_ext::adopt;
  static constexpr auto allocate = torch_dlpack_ext::allocate;
  static constexpr auto current_stream = torch_dlpack_ext::current_stream;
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
