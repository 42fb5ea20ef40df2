// A static exchange table from a few functions.
#pragma once

#include "object.h"

#include <cstddef>
#include <type_traits>

#include "../core/abi.h"
#include "../core/device.h"
#include "../core/error.h"
#include "../core/host.h"
#include "../core/tensor.h"
#include "../core/view.h"
#include "extended_table.h"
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
// Define any of the members below in your struct to replace its default.
struct ProducerBase {
  // void borrow(PyObject*, DLTensor&): an export without ownership.
  static constexpr std::nullptr_t borrow = nullptr;

  // void borrow_read_only(PyObject*, DLTensor&): the same for the input of a typed kernel, which
  // may stay shared copy-on-write. Defining it also says that borrow() gives writable memory.
  static constexpr std::nullptr_t borrow_read_only = nullptr;

  // Tensor export_read_only(PyObject*): an owning export that may stay shared in the same way.
  static constexpr std::nullptr_t export_read_only = nullptr;

  // void note_write(PyObject*): called before a kernel writes to an array that it has been given.
  // It may not run Python code.
  static constexpr std::nullptr_t note_write = nullptr;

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
using BorrowOf = decltype(Producer::borrow);
template <class Producer>
using ReadOnlyBorrowOf = decltype(Producer::borrow_read_only);
template <class Producer>
using ReadOnlyExportOf = decltype(Producer::export_read_only);
template <class Producer>
using NoteWriteOf = decltype(Producer::note_write);

// Whether the producer has an optional function. It need not derive from ProducerBase.
template <class Producer, template <class> class MemberOf, class = void>
inline constexpr bool kDefines = false;
template <class Producer, template <class> class MemberOf>
inline constexpr bool kDefines<Producer, MemberOf, std::void_t<MemberOf<Producer>>> =
    !std::is_null_pointer_v<MemberOf<Producer>>;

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

  template <bool kOnlyRead>
  static int export_tensor(void* object, DLManagedTensorVersioned** out) noexcept {
    try {
      check_pointers(object, out);
      if constexpr (kOnlyRead) {
        *out = Producer::export_read_only(static_cast<PyObject*>(object)).release();
      } else {
        *out = Producer::export_tensor(static_cast<PyObject*>(object)).release();
      }
      return 0;
    } catch (...) {
      return refuse_export();
    }
  }

  static int note_write(void* object) noexcept {
    try {
      Producer::note_write(static_cast<PyObject*>(object));
      return 0;
    } catch (...) {
      raise_in_python();
      return -1;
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

  template <bool kOnlyRead>
  static int borrow(void* object, DLTensor* out) noexcept {
    try {
      check_pointers(object, out);
      if constexpr (kOnlyRead) {
        Producer::borrow_read_only(static_cast<PyObject*>(object), *out);
      } else {
        Producer::borrow(static_cast<PyObject*>(object), *out);
      }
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

  static constexpr ExtendedTable table() noexcept {
    ExtendedTable table{{{kVersion, nullptr},
                         allocate,
                         export_tensor<false>,
                         import_tensor,
                         nullptr,
                         current_stream},
                        ExtendedTable::kMark,
                        sizeof(ExtendedTable),
                        nullptr,
                        nullptr,
                        nullptr};
    if constexpr (kDefines<Producer, BorrowOf>) {
      table.api.dltensor_from_py_object_no_sync = borrow<false>;
    }
    if constexpr (kDefines<Producer, ReadOnlyBorrowOf>) table.borrow_read_only = borrow<true>;
    if constexpr (kDefines<Producer, ReadOnlyExportOf>)
      table.export_read_only = export_tensor<true>;
    if constexpr (kDefines<Producer, NoteWriteOf>) table.note_write = note_write;
    return table;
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

template <class Producer>
inline constexpr ExtendedTable kExtendedTable = Slots<Producer>::table();

}  // namespace detail

// Constant, so it outlives every consumer that caches its address.
template <class Producer>
inline constexpr const DLPackExchangeAPI& kTable = detail::kExtendedTable<Producer>.api;

// The value for kTableAttribute.
template <class Producer>
Ref table_capsule() {
  auto& table = const_cast<detail::ExtendedTable&>(detail::kExtendedTable<Producer>);
  Ref capsule = checked(PyCapsule_New(&table.api, detail::kTableCapsuleName, nullptr));
  PyCapsule_SetContext(capsule.get(), &table.mark);
  return capsule;
}

// Puts the producer's table on a ready type, as a capsule and as the legacy int.
template <class Producer>
void publish(PyTypeObject* type) {
  const Ref address =
      checked(PyLong_FromVoidPtr(const_cast<DLPackExchangeAPI*>(&kTable<Producer>)));
  if (!detail::set_class_attribute(type, kTableAttribute, table_capsule<Producer>().get()) ||
      !detail::set_class_attribute(type, kLegacyTableAttribute, address.get())) {
    throw PythonError();
  }
}

}  // namespace python
DLX_END_NAMESPACE
