// Every private part of torch that the table relies on, each with what checks it.
//
// The compiler checks a member or a function that torch's headers declare. A few declarations are
// repeated here, because their headers would triple the build time, and the linker checks those.
// The self-test (table/self_test.cpp) checks layouts and meanings before the table is attached.
#pragma once

#include "compat.h"

#include <c10/core/impl/COW.h>
#include <c10/core/impl/COWDeleter.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/csrc/Export.h>

#include <functional>
#include <new>
#include <utility>

#include <dlx/python/object.h>

// Checked by the linker.
TORCH_PYTHON_API extern PyObject* THPVariableClass;
#if TORCH_AT_LEAST(2, 10)
TORCH_PYTHON_API PyObject* THPVariable_Wrap(at::TensorBase&& var);
#elif !TORCH_AT_LEAST(2, 9)
TORCH_PYTHON_API c10::impl::PyInterpreter* getPyInterpreter();
#endif
namespace at {
TORCH_API DLManagedTensor* toDLPack(const Tensor& src);
TORCH_API Tensor fromDLPack(DLManagedTensor* src, std::function<void(void*)> deleter);
}  // namespace at

namespace torch_dlpack_ext {

namespace py = dlx::python;

using StoragePtr = c10::intrusive_ptr<c10::StorageImpl>;

// How a Python tensor begins. Checked by the self-test.
struct PythonTensor {
  PyObject base;
#if TORCH_AT_LEAST(2, 10)
  at::Tensor payload;
  const at::Tensor& tensor() const noexcept { return payload; }
#else
  c10::MaybeOwned<at::Tensor> payload;
  const at::Tensor& tensor() const noexcept { return *payload; }
#endif
};

// The Python tensor for a new C++ one that has none yet; NULL with an exception set on failure.
// Checked by the linker and the self-test.
DLX_INLINE PyObject* wrap_new(at::Tensor&& tensor) {
#if TORCH_AT_LEAST(2, 10)
  return THPVariable_Wrap(std::move(tensor));
#else
  // These versions' own function copies the reference and looks for __torch_dispatch__, which is
  // a sixth of an import. A plain Tensor needs neither.
  auto* type = reinterpret_cast<PyTypeObject*>(THPVariableClass);
  PyObject* object = type->tp_alloc(type, 0);
  if (object == nullptr) return nullptr;
  c10::impl::PyObjectSlot* slot = tensor.unsafeGetTensorImpl()->pyobj_slot();
#if TORCH_AT_LEAST(2, 9)
  slot->init_pyobj(object);
#else
  slot->init_pyobj(getPyInterpreter(), object,
                   c10::impl::PyInterpreterStatus::DEFINITELY_UNINITIALIZED);
#endif
  using Payload = c10::MaybeOwned<at::Tensor>;
  new (&reinterpret_cast<PythonTensor*>(object)->payload)
      Payload(Payload::owned(std::move(tensor)));
  return object;
#endif
}

// `object` must be a tensor.
DLX_INLINE const at::Tensor& unwrap(PyObject* object) noexcept {
  return reinterpret_cast<const PythonTensor*>(object)->tensor();
}

// A reference that keeps a Python tensor alive, and keeps autograd from taking it over as a .grad.
// From torch 2.10 a second at::Tensor would take the GIL too, and cost more. The self-test checks
// the first of these effects, and tests/table/test_gradients.py the second.
struct HeldTensor {
  static constexpr bool kNeedsGil = TORCH_AT_LEAST(2, 10);
#if TORCH_AT_LEAST(2, 10)
  DLX_INLINE static void* take(PyObject* tensor) noexcept { return Py_NewRef(tensor); }
  DLX_INLINE static bool is_last(void* held) noexcept {
    return Py_REFCNT(static_cast<PyObject*>(held)) == 1;
  }
  DLX_INLINE static void drop(void* held) noexcept { Py_DECREF(static_cast<PyObject*>(held)); }
#else
  using Impl = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  DLX_INLINE static void* take(PyObject* tensor) noexcept {
    return Impl(unwrap(tensor).getIntrusivePtr()).release();
  }
  DLX_INLINE static bool is_last(void* held) noexcept {
    return c10::raw::intrusive_ptr::use_count(static_cast<c10::TensorImpl*>(held)) == 1;
  }
  DLX_INLINE static void drop(void* held) noexcept {
    Impl::reclaim(static_cast<c10::TensorImpl*>(held));
  }
#endif
};

// TensorImpl's protected members, whose public accessors each repeat tests that we have made once.
// Never instantiated. Checked by the compiler, and their meaning by the self-test.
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

// NULL for a tensor without one. Checked by the compiler.
DLX_INLINE c10::StorageImpl* storage_of(const c10::TensorImpl& impl) noexcept {
  return impl.unsafe_storage().unsafeGetStorageImpl();
}

// Neither copies nor refuses the memory. Checked by the compiler.
DLX_INLINE c10::DataPtr& memory_of(c10::StorageImpl& storage) noexcept {
  return storage._mutable_data_ptr_no_checks();
}

// Whether the storage shares its memory by _lazy_clone. Checked by the self-test.
DLX_INLINE bool is_lazy_clone(c10::StorageImpl& storage) noexcept {
  return memory_of(storage).get_deleter() == c10::impl::cow::cow_deleter;
}

// One more sharer of such memory. Checked by the self-test.
inline StoragePtr lazy_clone_of(c10::StorageImpl& storage) {
  return c10::impl::cow::lazy_clone_storage(storage);
}

// The deleter of from_blob(), and so of frombuffer(), from_numpy() and torch's from_dlpack().
// Asked of the running torch.
inline c10::DeleterFnPtr find_blob_deleter() {
  const auto keep = [](void* /*data*/) {};
  return c10::InefficientStdFunctionContext::makeDataPtr(nullptr, keep, c10::kCPU).get_deleter();
}

// The deleter of a storage's slice, which torch.load(mmap=True) makes. Asked of the running torch.
inline c10::DeleterFnPtr find_slice_deleter() {
  const auto torch = py::checked(PyImport_ImportModule("torch"));
  const auto whole = py::checked(PyObject_CallMethod(torch.get(), "UntypedStorage", "i", 1));
  const auto part = py::checked(PySequence_GetSlice(whole.get(), 0, 1));
  const auto address = py::checked(PyObject_GetAttrString(part.get(), "_cdata"));
  auto* storage = static_cast<c10::StorageImpl*>(PyLong_AsVoidPtr(address.get()));
  if (storage == nullptr) throw dlx::python::PythonError();
  return storage->data_ptr().get_deleter();
}

// c10::cuda::getStreamFromExternal, whose header needs the toolkit. Its result must have the layout
// of a c10::Stream, which current_stream.cpp checks at the first use.
using ExternalStream = c10::Stream(void* handle, c10::DeviceIndex device);
inline constexpr char kExternalStreamName[] = "_ZN3c104cuda21getStreamFromExternalEP11CUstream_sta";

// The thread's dispatch keys, with one lookup of its storage where the platform allows that.
// Checked by the compiler.
class LocalKeys {
 public:
#ifdef _WIN32  // a DLL cannot export a thread's variable
  c10::impl::LocalDispatchKeySet get() const { return c10::impl::tls_local_dispatch_key_set(); }
  void set_excluded(c10::DispatchKeySet keys) const {
    c10::impl::LocalDispatchKeySet all = get();
    all.excluded_ = keys;
    c10::impl::_force_tls_local_dispatch_key_set(all);
  }
#else
  DLX_INLINE c10::impl::LocalDispatchKeySet get() const { return *keys_; }
  DLX_INLINE void set_excluded(c10::DispatchKeySet keys) const { keys_->set_excluded(keys); }

 private:
  c10::impl::PODLocalDispatchKeySet* keys_ = &c10::impl::raw_local_dispatch_key_set;
#endif
};

}  // namespace torch_dlpack_ext
