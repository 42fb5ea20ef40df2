#include "describe.h"

#include <string_view>

#include <dlx/libtorch/torch_rules.h>

#include "aten_path.h"

namespace torch_dlpack_ext {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;

constexpr uint64_t kBackendBits = c10::full_backend_mask;
uint64_t fake_key = 0;  // torch's C++ fake tensors, where it has them

uint64_t functionalities(DispatchKeySet keys) { return compat::bits_of(keys) & ~kBackendBits; }

// 0 on a torch that lacks the key.
uint64_t key_named(std::string_view name) {
  for (int at = 1; at < static_cast<int>(DispatchKey::EndOfFunctionalityKeys); ++at) {
    const auto key = static_cast<DispatchKey>(at);
    if (name == c10::toString(key)) return functionalities(DispatchKeySet(key));
  }
  return 0;
}

// `keys` stand between the tensor's memory and its values. One that is not known here is refused.
[[noreturn]] DLX_COLD void refuse_keys(const c10::TensorImpl& impl, uint64_t keys) {
  dlx::libtorch::refuse_known_keys({DispatchKeySet::RAW, keys});
  refuse("the tensor is not a plain dense one: ", c10::toString(impl.key_set()), "; pass clone()");
}

[[noreturn]] DLX_COLD void refuse_without_storage(const c10::TensorImpl& impl) {
  try {
    impl.storage();
  } catch (...) {
    rethrow_as_stale();
  }
  refuse("the tensor has no storage; pass one that holds data");
}

bool is_python_fake(PyObject* object) {
  const auto module = py::checked(PyImport_ImportModule("torch._subclasses.fake_tensor"));
  const auto type = py::checked(PyObject_GetAttrString(module.get(), "FakeTensor"));
  return PyType_Check(type.get()) &&
         PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(type.get())) != 0;
}

// Throws where torch forbids data_ptr(). Where it only warns, we hand out NULL and need not.
void check_fake_access(c10::StorageImpl& storage) {
  struct Silence : c10::WarningHandler {
    void process(const c10::Warning& /*warning*/) override {}
  } silence;
  const c10::WarningUtils::WarningHandlerGuard guard(&silence);
  storage.mutable_data();
}

// Wrapper subclasses get a storage of the right size from the meta allocator.
bool is_wrapper(const c10::TensorImpl& impl, const c10::StorageImpl& storage) {
  return impl.is_python_dispatch() && storage.data() == nullptr &&
         (storage.allocator() == c10::GetAllocator(c10::kMeta) || storage.nbytes() > 0);
}

}  // namespace

void Describer::initialize() {
  harmless_keys_ = functionalities(kHarmlessKeys) | key_named("Named");
  fake_key = key_named("Fake");
  if (Devices::is_tuned(c10::kCPU)) {
    tuned_cpu_keys_ = DispatchKeySet(DispatchKey::CPU).raw_repr();
    tuned_gpu_keys_ = DispatchKeySet(DispatchKey::CUDA).raw_repr();
  }
}

c10::StorageImpl* Describer::describe(PyObject* object, DLTensor& out, Access access) {
  if (!is_tensor(object)) {
    dlx::fail(dlx::ErrorKind::kType, "expected a torch.Tensor, got ", Py_TYPE(object)->tp_name,
              "; convert it first");
  }
  try {
    return describe_tensor(object, out, access);
  } catch (...) {
    rethrow_as_refusal("give the tensor's memory");
  }
}

c10::StorageImpl* Describer::describe_tensor(PyObject* object, DLTensor& out, Access access) {
  const at::Tensor& tensor = unwrap(object);
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  constexpr DispatchKeySet kSignKeys({DispatchKey::Conjugate, DispatchKey::Negative});
  const uint64_t allowed = harmless_keys_ | fake_key | functionalities(c10::python_ks) |
                           functionalities(DispatchKeySet(DispatchKey::Dense)) |
                           (access == Access::kCopy ? functionalities(kSignKeys) : 0);
  if (const uint64_t keys = functionalities(impl.key_set()) & ~allowed) refuse_keys(impl, keys);

  c10::StorageImpl* storage = storage_of(impl);
  if (storage == nullptr) refuse_without_storage(impl);
  readable_data(*storage);
  const bool on_meta = storage->device_type() == c10::kMeta;
  const bool fake = (functionalities(impl.key_set()) & fake_key) != 0 ||
                    (on_meta && impl.is_python_dispatch() && is_python_fake(object));
  if (fake) {
    check_fake_access(*storage);
  } else if (is_wrapper(impl, *storage)) {
    refuse(Py_TYPE(object)->tp_name, " is a wrapper subclass with no memory of its own; pass the ",
           "tensor that it wraps (for a DTensor, to_local())");
  } else if (on_meta) {
    refuse("the tensor is on the meta device and has no memory; materialise it with to_empty()");
  }

  // A subclass may compute these in Python, so each is read once.
  const c10::IntArrayRef shape = impl.sizes();
  const c10::IntArrayRef strides = impl.strides();
  if (shape.size() != strides.size()) {
    refuse("the tensor has ", shape.size(), " sizes and ", strides.size(),
           " strides; fix its class");
  }
  Geometry geometry{shape.data(), strides.data(), shape.size(), 0, impl.storage_offset(), false};
  const DTypes::Entry& dtype = DTypes::of(c10::typeMetaToScalarType(impl.dtype()));
  set_layout(geometry, dtype, out);
  geometry.elements = dlx::View(out).element_count();
  out.data = nullptr;
  out.device = Devices::to_dlpack(fake ? impl.device() : storage->device());
  if (fake) return nullptr;

  const bool stays_shared = access != Access::kWrite && is_copy_on_write(*storage);
  void* base = stays_shared ? const_cast<void*>(storage->data()) : storage->mutable_data();
  void* first = first_element(geometry, dtype, base, storage->nbytes());
  // ATen would materialise a shared tensor, and recent versions refuse the sign bits.
  if (!Devices::is_tuned(storage->device_type()) && !stays_shared && access != Access::kCopy) {
    aten::locate(tensor, out);
  } else if (first != nullptr && dlx::has_opaque_data(out.device.device_type)) {
    out.data = base;
    out.byte_offset = geometry.offset * dtype.itemsize;
  } else {
    out.data = first;
  }
  return storage;
}

}  // namespace torch_dlpack_ext
