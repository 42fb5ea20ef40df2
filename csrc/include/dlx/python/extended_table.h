// What a table of the kit's making offers beyond DLPack's, and how a consumer finds out.
#pragma once

#include "object.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "../core/abi.h"

DLX_BEGIN_NAMESPACE
namespace python::detail {

inline constexpr const char* kTableCapsuleName = "dlpack_exchange_api";

// Each returns 0, or -1 with a Python exception set.
using BorrowSlot = int (*)(void* object, DLTensor* out);
using ExportSlot = int (*)(void* object, DLManagedTensorVersioned** out);
using WriteSlot = int (*)(void* object);

// Producer and consumer may have been built with different kits, so fields are only ever appended,
// and a consumer reads only those that lie within `size`. The capsule's context points at `mark`,
// so no foreign memory is read to find out whether a table is one of these.
// Any slot may be NULL. ProducerBase says what each does.
struct ExtendedTable {
  static constexpr uint64_t kMark = 0x32'7478'655f'786c'64;  // "dlx_ext2"

  DLPackExchangeAPI api;
  uint64_t mark;
  uint64_t size;  // of this struct in the producer's kit
  BorrowSlot borrow_read_only;
  ExportSlot export_read_only;
  WriteSlot note_write;
};

// The extra slots behind `attribute`, the value that publishes `api`. Each that the producer lacks
// is NULL, and `mark` is 0 where the table is not of the kit's making.
inline ExtendedTable find_extension(PyObject* attribute, const DLPackExchangeAPI* api) {
  ExtendedTable known{};
  if (api == nullptr || !PyCapsule_CheckExact(attribute)) return known;
  const auto* table = reinterpret_cast<const ExtendedTable*>(api);
  if (PyCapsule_GetContext(attribute) == api + 1 && table->mark == ExtendedTable::kMark) {
    std::memcpy(&known, table, std::min<size_t>(table->size, sizeof(known)));
  }
  return known;
}

}  // namespace python::detail
DLX_END_NAMESPACE
