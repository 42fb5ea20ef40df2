// Finding the exchange table of a Python type.
#pragma once

#include "object.h"

#include <cstdint>
#include <utility>

#include "../core/abi.h"
#include "../core/error.h"
#include "extended_table.h"
#include "stock_torch.h"

DLX_BEGIN_NAMESPACE
namespace python {

// Where a type publishes its table, as a capsule.
inline constexpr const char* kTableAttribute = "__dlpack_c_exchange_api__";
// Where older consumers look for it, as an int.
inline constexpr const char* kLegacyTableAttribute = "__c_dlpack_exchange_api__";

// The position in the type's MRO of the first class that defines `name` itself, or PY_SSIZE_T_MAX.
inline Py_ssize_t depth_of_definition(PyTypeObject* type, PyObject* name) {
#ifdef Py_LIMITED_API
  const Ref bases = checked(PyObject_GetAttrString(reinterpret_cast<PyObject*>(type), "__mro__"));
#else
  const Ref bases = Ref::share(type->tp_mro);
#endif
  for (Py_ssize_t depth = 0; bases && depth < detail::tuple_size(bases.get()); ++depth) {
    PyObject* base = detail::tuple_item(bases.get(), depth);
#ifdef Py_LIMITED_API
    const Ref members = checked(PyObject_GetAttrString(base, "__dict__"));
#else
    // Built-in types have no tp_dict from Python 3.12 on, and know nothing of DLPack either.
    const Ref members = Ref::share(reinterpret_cast<PyTypeObject*>(base)->tp_dict);
#endif
    if (members && PySequence_Contains(members.get(), name) == 1) return depth;
  }
  return PY_SSIZE_T_MAX;
}

namespace detail {

// How to get at the arrays of one type. Any pointer may be NULL.
struct FoundTable {
  const DLPackExchangeAPI* api;
  // These give a view that holds nothing, so each is NULL where other threads could run between
  // it and the kernel.
  BorrowSlot borrow;
  BorrowSlot borrow_to_read;   // leaves copy-on-write memory shared, where the table can
  BorrowSlot borrow_to_write;  // only where the table vouches that its memory is writable
  ExportSlot export_read_only;
  WriteSlot note_write;
  // Whether the type is a torch tensor whose exports must go through StockTorch.
  bool is_stock_torch;
  bool is_of_the_kit;  // such a table never frees a tensor that it fails to import
};

// The attribute of the most derived class that has either name, so a subclass's own table wins.
inline Ref table_attribute(PyTypeObject* type) {
  static PyObject* const names[] = {intern(kTableAttribute), intern(kLegacyTableAttribute)};
  const Py_ssize_t standard = depth_of_definition(type, names[0]);
  const Py_ssize_t legacy = depth_of_definition(type, names[1]);
  if (standard == PY_SSIZE_T_MAX && legacy == PY_SSIZE_T_MAX) return {};
  return checked(
      PyObject_GetAttr(reinterpret_cast<PyObject*>(type), names[legacy < standard ? 1 : 0]));
}

inline const DLPackExchangeAPIHeader* table_address(PyTypeObject* type, PyObject* attribute) {
  void* address = nullptr;
  if (PyCapsule_CheckExact(attribute)) {
    address = PyCapsule_GetPointer(attribute, kTableCapsuleName);
  } else if (PyLong_CheckExact(attribute)) {
    address = PyLong_AsVoidPtr(attribute);
  }
  // No table lies in the first page, or at a negative int.
  if (reinterpret_cast<intptr_t>(address) < 4096) {
    PyErr_Clear();
    fail(ErrorKind::kValue, "the exchange table of ", type_name(type), " is not a capsule named '",
         kTableCapsuleName, "' or a table's address; fix or delete the attribute");
  }
  return static_cast<const DLPackExchangeAPIHeader*>(address);
}

// NULL where the attribute leads to no table of our major version.
inline const DLPackExchangeAPI* compatible_table(PyTypeObject* type, PyObject* attribute) {
  if (attribute == nullptr || attribute == Py_None) return nullptr;
  const DLPackExchangeAPIHeader* header = table_address(type, attribute);
  // Bounded, so that a chain which loops ends the search.
  for (int depth = 0; header != nullptr && depth < 64; ++depth, header = header->prev_api) {
    if (header->version.major == kVersion.major) {
      return reinterpret_cast<const DLPackExchangeAPI*>(header);
    }
  }
  return nullptr;
}

DLX_NOINLINE inline FoundTable search_table(PyTypeObject* type) {
  const Ref attribute = table_attribute(type);
  FoundTable found{};
  found.api = compatible_table(type, attribute.get());
  const ExtendedTable extended = find_extension(attribute.get(), found.api);
  found.export_read_only = extended.export_read_only;
  found.note_write = extended.note_write;
  const bool is_torch = derives_from(type, "torch._C.TensorBase");
  found.is_of_the_kit = extended.mark != 0;
  found.is_stock_torch = is_torch && extended.mark == 0;
  const bool notes_in_python = is_torch && found.note_write == nullptr;
  if (notes_in_python) found.note_write = StockTorch::note_write;
#ifndef Py_GIL_DISABLED
  if (found.api != nullptr && !found.is_stock_torch) {
    const BorrowSlot read_only = extended.borrow_read_only;
    found.borrow = found.api->dltensor_from_py_object_no_sync;
    found.borrow_to_read = read_only != nullptr ? read_only : found.borrow;
    if (read_only != nullptr && !notes_in_python) found.borrow_to_write = found.borrow;
  }
#endif
  return found;
}

// In both caches, what find() returns is valid until the next find(), or until Python code runs.

#ifdef Py_LIMITED_API

// The stable ABI cannot see that a type has changed. So an entry keeps its type alive, and the
// table that it had, until another type takes its place.
class StableTableCache {
 public:
  DLX_INLINE static const FoundTable& find(PyTypeObject* type) {
    Entry& entry = entries_[(reinterpret_cast<uintptr_t>(type) >> 4) % kSize];
    return DLX_UNLIKELY(entry.type != type) ? refill(entry, type) : entry.table;
  }

 private:
  struct Entry {
    PyTypeObject* type;
    FoundTable table;
  };
  static constexpr unsigned int kSize = 127;

  DLX_COLD static const FoundTable& refill(Entry& entry, PyTypeObject* type) {
    const FoundTable table = search_table(type);
    // Releasing a type may run Python code, which may fill the entry again.
    while (entry.type != nullptr) {
      Ref::steal(reinterpret_cast<PyObject*>(std::exchange(entry.type, nullptr)));
    }
    Py_INCREF(reinterpret_cast<PyObject*>(type));
    entry = {type, table};
    return entry.table;
  }

  static inline Entry entries_[kSize];
};
using TableCache = StableTableCache;

#else

// Changes whenever the type or one of its bases does, and is never reused. 0 is no tag.
DLX_INLINE unsigned int version_tag(PyTypeObject* type) noexcept {
#if PY_VERSION_HEX < 0x030C0000
  if ((type->tp_flags & Py_TPFLAGS_VALID_VERSION_TAG) == 0) return 0;
#endif
  return type->tp_version_tag;
}

class TableCache {
 public:
  DLX_INLINE static const FoundTable& find(PyTypeObject* type) {
    const unsigned int tag = version_tag(type);
    const Entry& entry = entries_[tag % kSize];
    if (DLX_UNLIKELY(entry.tag != tag || entry.type != type)) return refill(type);
    return entry.table;
  }

 private:
  struct Entry {
    PyTypeObject* type;
    unsigned int tag;
    FoundTable table;
  };
  static constexpr unsigned int kSize = 64;

  DLX_COLD static const FoundTable& refill(PyTypeObject* type) {
    // A type gets its tag at the first attribute lookup.
    if (version_tag(type) == 0) optional_attribute(reinterpret_cast<PyObject*>(type), "__init__");
    const unsigned int tag = version_tag(type);
    const FoundTable table = search_table(type);
    // A type without a tag could change unnoticed, so its entry never matches.
    return (entries_[tag % kSize] = {tag != 0 ? type : nullptr, tag, table}).table;
  }

#ifdef Py_GIL_DISABLED
  static inline thread_local Entry entries_[kSize];
#else
  static inline Entry entries_[kSize];
#endif
};

#endif

DLX_INLINE const FoundTable& find_table(PyObject* object) {
  if (DLX_UNLIKELY(object == nullptr)) {
    // NULL is most often the result of a call that failed.
    if (PyErr_Occurred() != nullptr) throw PythonError();
    fail(ErrorKind::kType, "expected an array, got NULL; pass an object");
  }
  return TableCache::find(Py_TYPE(object));
}

}  // namespace detail
}  // namespace python
DLX_END_NAMESPACE
