// A static exchange table from a few functions.
#pragma once

#include "object.h"

#include <cstddef>
#include <type_traits>

#include "../abi.h"
#include "../device.h"
#include "../error.h"
#include "../host.h"
#include "../tensor.h"
#include "../view.h"
#include "guard.h"
#include "lifetime.h"
#include "lookup.h"

DLX_BEGIN_NAMESPACE
namespace python {

// Derive from this and add three static functions, which run with the GIL:
//
//   Tensor export_tensor(PyObject*)         an owning export; check the object's type
//   Ref wrap(const ValidView&)              an object for foreign memory, which it does not own yet
//   void adopt(PyObject*, Tensor) noexcept  gives that object the ownership
//
// An import has two steps so that a failed one never calls the deleter: tvm-ffi calls it itself.
// Hide the defaults below as needed.
struct ProducerBase {
  // void borrow(PyObject*, DLTensor&): an export without ownership.
  static constexpr std::nullptr_t borrow = nullptr;

  // Whether a BufferError from an export forbids the consumer to try __dlpack__.
  static constexpr bool kRefusalsAreFinal = false;

  // May run without the GIL. The prototype's ndim and shape pointer have been checked.
  static Tensor allocate(const DLTensor& prototype) { return allocate_host(prototype); }

  // May run without the GIL. Not called for host memory.
  static void* current_stream(DLDevice /*device*/) { return nullptr; }

  // For __dlpack__ on device memory: makes `stream` (NULL is the default) wait for the object.
  static void make_ready(PyObject* /*object*/, DLDevice device, void* /*stream*/) {
    fail(ErrorKind::kBuffer, "the producer cannot order streams on ", to_string(device),
         "; synchronise it yourself and pass stream=-1");
  }
};

namespace detail {

template <class Producer>
struct Slots {
  using SetError = void (*)(void*, const char*, const char*);

  static int allocate(DLTensor* prototype, DLManagedTensorVersioned** out, void* context,
                      SetError set_error) noexcept {
    try {
      check_pointers(prototype, out);
      check_header(*prototype);
      *out = Producer::allocate(*prototype).release();
      return 0;
    } catch (...) {
      describe_exception([&](ErrorKind kind, const char* message) {
        // tvm-ffi turns a kind that it does not know, such as BufferError, into RuntimeError.
        const char* name = kind == ErrorKind::kMemory    ? "MemoryError"
                           : kind == ErrorKind::kRuntime ? "RuntimeError"
                                                         : "ValueError";
        if (set_error != nullptr) set_error(context, name, message);
      });
      return -1;
    }
  }

  static int export_tensor(void* object, DLManagedTensorVersioned** out) noexcept {
    try {
      check_pointers(object, out);
      *out = Producer::export_tensor(static_cast<PyObject*>(object)).release();
      return 0;
    } catch (...) {
      return refuse_export();
    }
  }

  static int import_tensor(DLManagedTensorVersioned* managed, void** out) noexcept {
    try {
      check_pointers(managed, out);
      if (DLX_UNLIKELY(managed->version.major != kVersion.major)) fail_version(managed->version);
      Ref object = Producer::wrap(ValidView(managed->dl_tensor, managed->flags));
      static_assert(noexcept(Producer::adopt(object.get(), Tensor())), "adopt() must be noexcept");
      Producer::adopt(object.get(), Tensor::adopt(managed));
      *out = object.release();
      return 0;
    } catch (...) {
      raise_in_python();
      return -1;
    }
  }

  static int borrow(void* object, DLTensor* out) noexcept {
    try {
      check_pointers(object, out);
      Producer::borrow(static_cast<PyObject*>(object), *out);
      return 0;
    } catch (...) {
      return refuse_export();
    }
  }

  static int current_stream(DLDeviceType type, int32_t id, void** out) noexcept {
    try {
      check_pointers(out, out);
      *out = is_host(type) ? nullptr : Producer::current_stream(DLDevice{type, id});
      return 0;
    } catch (...) {
      const GilLock locked;
      raise_in_python();
      return -1;
    }
  }

  static constexpr auto optional_borrow() noexcept -> int (*)(void*, DLTensor*) {
    if constexpr (std::is_null_pointer_v<decltype(Producer::borrow)>) {
      return nullptr;
    } else {
      return borrow;
    }
  }

  DLX_INLINE static void check_pointers(const void* in, const void* out) {
    if (DLX_UNLIKELY(in == nullptr || out == nullptr)) {
      fail(ErrorKind::kValue, "an exchange table slot got a NULL argument; pass valid pointers");
    }
  }

  DLX_COLD static int refuse_export() noexcept {
    raise_in_python();
    if (Producer::kRefusalsAreFinal && PyErr_ExceptionMatches(PyExc_BufferError) != 0) {
      const PythonError refusal;
      refusal.mark_final();
      refusal.restore();
    }
    return -1;
  }
};

}  // namespace detail

// Constant, so it outlives every consumer that caches its address.
template <class Producer>
inline constexpr DLPackExchangeAPI kTable{
    {kVersion, nullptr},
    detail::Slots<Producer>::allocate,
    detail::Slots<Producer>::export_tensor,
    detail::Slots<Producer>::import_tensor,
    detail::Slots<Producer>::optional_borrow(),
    detail::Slots<Producer>::current_stream,
};

// Puts the producer's table on a ready type, as a capsule and as the legacy int.
template <class Producer>
void publish(PyTypeObject* type) {
  void* table = const_cast<DLPackExchangeAPI*>(&kTable<Producer>);
  const Ref capsule = checked(PyCapsule_New(table, detail::kTableCapsuleName, nullptr));
  const Ref address = checked(PyLong_FromVoidPtr(table));
  // Through the dict, since static and immutable types refuse setattr.
  const bool published =
      PyDict_SetItemString(type->tp_dict, detail::kTableAttribute, capsule.get()) == 0 &&
      PyDict_SetItemString(type->tp_dict, detail::kLegacyTableAttribute, address.get()) == 0;
  PyType_Modified(type);
  if (!published) throw PythonError();
}

}  // namespace python
DLX_END_NAMESPACE
