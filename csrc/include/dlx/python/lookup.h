// Finding the exchange table of a Python type.
#pragma once

#include "object.h"

#include <cstdint>

#include "../abi.h"
#include "../error.h"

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

inline constexpr const char* kTableCapsuleName = "dlpack_exchange_api";

using BorrowSlot = int (*)(void* object, DLTensor* out);

// A table of the kit's making. Its capsule's context points at `mark`, which no other capsule's
// does by chance, so looking for the additions reads no foreign memory.
struct ExtendedTable {
  static constexpr uint64_t kMark = 0x31'7478'655f'786c'64;  // "dlx_ext1"

  DLPackExchangeAPI api;
  uint64_t mark;
  // May be NULL. Leaves copy-on-write memory shared, and says that the table's own borrow slot
  // gives writable memory.
  BorrowSlot borrow_read_only;
};

struct FoundTable {
  const DLPackExchangeAPI* api;
  BorrowSlot borrow_read_only;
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

inline BorrowSlot find_read_only_borrow(PyObject* attribute, const DLPackExchangeAPI* api) {
  const void* after = api + 1;
  if (!PyCapsule_CheckExact(attribute) || PyCapsule_GetContext(attribute) != after) return nullptr;
  const auto* extended = reinterpret_cast<const ExtendedTable*>(api);
  return extended->mark == ExtendedTable::kMark ? extended->borrow_read_only : nullptr;
}

// Empty where the type has no table of our major version.
DLX_NOINLINE inline FoundTable search_table(PyTypeObject* type) {
  const Ref attribute = table_attribute(type);
  if (!attribute || attribute.get() == Py_None) return {};
  const DLPackExchangeAPIHeader* header = table_address(type, attribute.get());
  // Bounded, so that a chain which loops ends the search.
  for (int depth = 0; header != nullptr && depth < 64; ++depth, header = header->prev_api) {
    if (header->version.major == kVersion.major) {
      const auto* api = reinterpret_cast<const DLPackExchangeAPI*>(header);
      return {api, find_read_only_borrow(attribute.get(), api)};
    }
  }
  return {};
}

#ifdef Py_LIMITED_API

// The stable ABI cannot see that a type has changed. So an entry keeps its type alive, and the
// table that it had, until another type takes its place.
class StableTableCache {
 public:
  DLX_INLINE static FoundTable find(PyTypeObject* type) {
    Entry& entry = entries_[(reinterpret_cast<uintptr_t>(type) >> 4) % kSize];
    return DLX_UNLIKELY(entry.type != type) ? refill(entry, type) : entry.table;
  }

 private:
  struct Entry {
    PyTypeObject* type;
    FoundTable table;
  };
  static constexpr unsigned int kSize = 127;

  DLX_COLD static FoundTable refill(Entry& entry, PyTypeObject* type) {
    const FoundTable table = search_table(type);
    const Ref evicted = Ref::steal(reinterpret_cast<PyObject*>(entry.type));
    Py_INCREF(reinterpret_cast<PyObject*>(type));
    entry = {type, table};
    return table;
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
  DLX_INLINE static FoundTable find(PyTypeObject* type) {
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

  DLX_COLD static FoundTable refill(PyTypeObject* type) {
    // A type gets its tag at the first attribute lookup.
    if (version_tag(type) == 0) optional_attribute(reinterpret_cast<PyObject*>(type), "__init__");
    const unsigned int tag = version_tag(type);
    const FoundTable table = search_table(type);
    if (tag != 0) entries_[tag % kSize] = {type, tag, table};
    return table;
  }

#ifdef Py_GIL_DISABLED
  static inline thread_local Entry entries_[kSize];
#else
  static inline Entry entries_[kSize];
#endif
};

#endif

}  // namespace detail
}  // namespace python
DLX_END_NAMESPACE
