// What torch's own table and __dlpack__ leave undone, made up for through torch's Python API.
// Every function here may run Python code.
#pragma once

#include "object.h"

#include <atomic>
#include <cstdint>
#include <utility>

#include "../core/builder.h"
#include "../core/error.h"
#include "../core/tensor.h"
#include "guard.h"
#include "lifetime.h"

DLX_BEGIN_NAMESPACE
namespace python::detail {

// Only for a process in which a torch tensor has been seen. The references are never released.
class StockTorch {
 public:
  static void prepare() {
    get();
    ShutdownGuard::watch_shutdown();
  }

  // Checks a fresh export of `object`. The result has its own shape and strides and holds the
  // storage, where torch's holds only the tensor, which `.data = ...` points at other memory.
  static Tensor secure(PyObject* object, Tensor exported) {
    const StockTorch& torch = get();
    const ValidView view = exported.valid_view();
    const Format format = exported.format();
    const Unobserved unobserved(torch, object);
    const Ref storage = call(torch.untyped_storage_, object);
    torch.check_memory(object, storage.get(), view);
    Tensor secured = Builder(std::pair(std::move(exported), KeepAlive(storage.get())), view.rank())
                         .like(view)
                         .flags(view.flags())
                         .build_unchecked(format);
    // These questions come last, because torch releases the GIL to answer them.
    if (view.dtype().code == kDLComplex && ask(torch.is_conj_, object)) {
      fail_sign_bit("conjugate", "resolve_conj()");
    }
    if (ask(torch.is_neg_, object)) fail_sign_bit("negative", "resolve_neg()");
    return secured;
  }

  // A WriteSlot. It bumps the tensor's version, so that autograd refuses a saved tensor.
  static int note_write(void* tensor) noexcept {
    try {
      const StockTorch& torch = get();
      auto* object = static_cast<PyObject*>(tensor);
      const Unobserved unobserved(torch, object);
      // An inference tensor has no version.
      if (!ask(torch.is_inference_, object)) call(torch.increment_version_, object);
      return 0;
    } catch (...) {
      raise_in_python();
      return -1;
    }
  }

 private:
  // For a scope, no __torch_function__ sees the questions. Some subclasses would refuse them.
  class Unobserved {
   public:
    Unobserved(const StockTorch& torch, PyObject* object) {
      if (!ask(torch.has_torch_function_, object)) return;
      scope_ = checked(PyObject_CallNoArgs(torch.disable_torch_function_));
      checked(PyObject_CallMethod(scope_.get(), "__enter__", nullptr));
    }
    Unobserved(const Unobserved&) = delete;
    Unobserved& operator=(const Unobserved&) = delete;
    ~Unobserved() {
      if (!scope_) return;
      Ref::steal(PyObject_CallMethod(scope_.get(), "__exit__", "OOO", Py_None, Py_None, Py_None));
    }

   private:
    Ref scope_;
  };

  static const StockTorch& get() {
    // The lookups may release the GIL, which would deadlock under the lock of a local static.
    const StockTorch* found = instance_.load(std::memory_order_acquire);
    if (found == nullptr) instance_.store(found = new StockTorch(), std::memory_order_release);
    return *found;
  }

  static PyObject* find(const char* module, const char* name, const char* member = nullptr) {
    Ref found = checked(PyObject_GetAttrString(checked(PyImport_ImportModule(module)).get(), name));
    if (member != nullptr) found = checked(PyObject_GetAttrString(found.get(), member));
    return found.release();
  }

  static Ref call(PyObject* function, PyObject* object) {
    return checked(PyObject_CallFunctionObjArgs(function, object, nullptr));
  }
  static bool ask(PyObject* function, PyObject* object) {
    return call(function, object).get() == Py_True;
  }
  static int64_t count(PyObject* function, PyObject* object) {
    const long long number = PyLong_AsLongLong(call(function, object).get());
    if (number == -1 && PyErr_Occurred() != nullptr) throw PythonError();
    return number;
  }

  [[noreturn]] DLX_COLD static void fail_sign_bit(const char* bit, const char* remedy) {
    fail(ErrorKind::kBuffer, "the tensor has the ", bit,
         " bit set, which DLPack cannot express; pass ", remedy);
  }

  void check_memory(PyObject* object, PyObject* storage, const ValidView& view) const {
    if (view.footprint().elements == 0) return;
    const int64_t offset = count(storage_offset_, object) * (element_bits(view.dtype()) / 8);
    // Torch adds the offset to a NULL pointer too.
    const int64_t bytes =
        view.address() == static_cast<uintptr_t>(offset) ? 0 : count(nbytes_, storage);
    if (view.footprint().bytes_after <= bytes - offset) return;
    fail(ErrorKind::kBuffer, "the tensor's storage has ", bytes,
         " bytes of memory, too few for the view; restore a storage that was freed, or unwrap a "
         "wrapper subclass");
  }

  static inline std::atomic<const StockTorch*> instance_{nullptr};

  PyObject* has_torch_function_ = find("torch.overrides", "has_torch_function_unary");
  PyObject* disable_torch_function_ = find("torch._C", "DisableTorchFunction");
  PyObject* increment_version_ = find("torch.autograd.graph", "increment_version");
  PyObject* is_conj_ = find("torch", "Tensor", "is_conj");
  PyObject* is_neg_ = find("torch", "Tensor", "is_neg");
  PyObject* is_inference_ = find("torch", "Tensor", "is_inference");
  PyObject* storage_offset_ = find("torch", "Tensor", "storage_offset");
  PyObject* untyped_storage_ = find("torch", "Tensor", "untyped_storage");
  PyObject* nbytes_ = find("torch", "UntypedStorage", "nbytes");
};

}  // namespace python::detail
DLX_END_NAMESPACE
