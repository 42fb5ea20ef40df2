// Tensors in and out of DLPack capsules.
#pragma once

#include "object.h"

#include <cstring>
#include <optional>

#include "../core/error.h"
#include "../core/tensor.h"

DLX_BEGIN_NAMESPACE
namespace python {

namespace detail {

template <class Managed>
inline constexpr const char* kCapsuleName = "dltensor";
template <>
inline constexpr const char* kCapsuleName<DLManagedTensorVersioned> = "dltensor_versioned";

// A consumer renames the capsule; only one that kept its name still owns the tensor.
template <class Managed>
void free_unconsumed(PyObject* capsule) noexcept {
  const char* name = PyCapsule_GetName(capsule);
  if (name == nullptr || name[0] == 'u' || std::strcmp(name, kCapsuleName<Managed>) != 0) return;
  auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule, name));
  std::optional<PythonError> pending;
  if (DLX_UNLIKELY(PyErr_Occurred() != nullptr)) pending.emplace();
  if (managed->deleter != nullptr) managed->deleter(managed);
  if (pending) pending->restore();
}

template <class Managed>
Ref make_capsule(Managed* managed) {
  PyObject* capsule = PyCapsule_New(managed, kCapsuleName<Managed>, free_unconsumed<Managed>);
  if (DLX_UNLIKELY(capsule == nullptr)) {
    const Tensor unwanted = Tensor::adopt(managed);
    throw PythonError();
  }
  return Ref::steal(capsule);
}

// Without a GIL, two threads could otherwise both find a capsule unused.
class ObjectLock {
 public:
#ifdef Py_GIL_DISABLED
  explicit ObjectLock(PyObject* object) noexcept { PyCriticalSection_Begin(&section_, object); }
  ~ObjectLock() { PyCriticalSection_End(&section_); }

 private:
  PyCriticalSection section_;
#else
  explicit ObjectLock(PyObject* /*object*/) noexcept {}
#endif
};

}  // namespace detail

// The capsule frees the tensor unless it is consumed.
inline Ref to_capsule(Tensor tensor, Format format = Format::kVersioned) {
  return format == Format::kVersioned ? detail::make_capsule(tensor.release())
                                      : detail::make_capsule(tensor.release_legacy());
}

// Consumes a capsule of either format.
inline Tensor from_capsule(PyObject* capsule) {
  if (DLX_UNLIKELY(!PyCapsule_CheckExact(capsule))) {
    fail(ErrorKind::kType, "expected a DLPack capsule, got ", detail::type_name(capsule),
         "; __dlpack__ must return a capsule");
  }
  const detail::ObjectLock lock(capsule);
  const char* given = PyCapsule_GetName(capsule);
  const char* name = given != nullptr ? given : "";
  void* managed = PyCapsule_GetPointer(capsule, given);
  if (std::strcmp(name, detail::kCapsuleName<DLManagedTensorVersioned>) == 0) {
    PyCapsule_SetName(capsule, "used_dltensor_versioned");
    return Tensor::adopt(static_cast<DLManagedTensorVersioned*>(managed));
  }
  if (std::strcmp(name, detail::kCapsuleName<DLManagedTensor>) == 0) {
    PyCapsule_SetName(capsule, "used_dltensor");
    return Tensor::adopt(static_cast<DLManagedTensor*>(managed));
  }
  if (std::strstr(name, "used_dltensor") == name) {
    fail(ErrorKind::kValue, "the DLPack capsule has already been consumed; export a new one");
  }
  fail(ErrorKind::kType, "expected a DLPack capsule, got one named '", name,
       "'; pass the array itself");
}

}  // namespace python
DLX_END_NAMESPACE
