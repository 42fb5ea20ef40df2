// Finding the exchange table of a Python type.
#pragma once

#include "object.h"

#include <cstdint>

#include "../abi.h"
#include "../error.h"

DLX_BEGIN_NAMESPACE
namespace python::detail {

inline constexpr const char* kTableAttribute = "__dlpack_c_exchange_api__";
inline constexpr const char* kLegacyTableAttribute = "__c_dlpack_exchange_api__";
inline constexpr const char* kTableCapsuleName = "dlpack_exchange_api";

// The attribute of the most derived class that has either name, so a subclass's own table wins.
inline Ref table_attribute(PyTypeObject* type) {
  static PyObject* const names[] = {intern(kTableAttribute), intern(kLegacyTableAttribute)};
  const Ref bases = Ref::share(type->tp_mro);
  for (Py_ssize_t index = 0; bases && index < PyTuple_GET_SIZE(bases.get()); ++index) {
    auto* base = reinterpret_cast<PyTypeObject*>(PyTuple_GET_ITEM(bases.get(), index));
    for (PyObject* name : names) {
      // Built-in types have no tp_dict from Python 3.12 on, and no table either.
      if (base->tp_dict != nullptr && PyDict_Contains(base->tp_dict, name) == 1) {
        return checked(PyObject_GetAttr(reinterpret_cast<PyObject*>(type), name));
      }
    }
  }
  return {};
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
    fail(ErrorKind::kValue, "the exchange table of ", type->tp_name, " is not a capsule named '",
         kTableCapsuleName, "' or a table's address; fix or delete the attribute");
  }
  return static_cast<const DLPackExchangeAPIHeader*>(address);
}

// NULL where the type has no table of our major version.
DLX_NOINLINE inline const DLPackExchangeAPI* search_table(PyTypeObject* type) {
  const Ref attribute = table_attribute(type);
  if (!attribute || attribute.get() == Py_None) return nullptr;
  const DLPackExchangeAPIHeader* header = table_address(type, attribute.get());
  // Bounded, so that a chain which loops ends the search.
  for (int depth = 0; header != nullptr && depth < 64; ++depth, header = header->prev_api) {
    if (header->version.major == kVersion.major) {
      return reinterpret_cast<const DLPackExchangeAPI*>(header);
    }
  }
  return nullptr;
}

// Changes whenever the type or one of its bases does, and is never reused. 0 is no tag.
DLX_INLINE unsigned int version_tag(PyTypeObject* type) noexcept {
#if PY_VERSION_HEX < 0x030C0000
  if ((type->tp_flags & Py_TPFLAGS_VALID_VERSION_TAG) == 0) return 0;
#endif
  return type->tp_version_tag;
}

class TableCache {
 public:
  DLX_INLINE static const DLPackExchangeAPI* find(PyTypeObject* type) {
    const unsigned int tag = version_tag(type);
    const Entry& entry = entries_[tag % kSize];
    if (DLX_UNLIKELY(entry.tag != tag || entry.type != type)) return refill(type);
    return entry.table;
  }

 private:
  struct Entry {
    PyTypeObject* type;
    unsigned int tag;
    const DLPackExchangeAPI* table;
  };
  static constexpr unsigned int kSize = 64;

  DLX_COLD static const DLPackExchangeAPI* refill(PyTypeObject* type) {
    // A type gets its tag at the first attribute lookup.
    if (version_tag(type) == 0) optional_attribute(reinterpret_cast<PyObject*>(type), "__init__");
    const unsigned int tag = version_tag(type);
    const DLPackExchangeAPI* table = search_table(type);
    if (tag != 0) entries_[tag % kSize] = {type, tag, table};
    return table;
  }

#ifdef Py_GIL_DISABLED
  static inline thread_local Entry entries_[kSize];
#else
  static inline Entry entries_[kSize];
#endif
};

}  // namespace python::detail
DLX_END_NAMESPACE
