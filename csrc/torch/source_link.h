// A returning export whose Python tensor must live as long as the result's memory.
//
// Libraries hang the real owner of foreign memory on the tensor, and autograd adds in place to a
// gradient that nobody holds. Such a result gets a link: a fixed storage on the same memory, which
// holds the source.
#pragma once

#include "compat.h"

#include "storage_hold.h"

namespace torch_dlpack_ext {

// All need the GIL.

// Whether the tensor, or a base that it keeps alive, has an attribute, a slot or a finaliser.
bool may_carry_owner(PyObject* tensor);

// For a hold with a source: its storage where the source may die, else a link to it.
StoragePtr storage_for_result(const StorageHold& hold);

// The deleter of a link's memory, by which a link is recognised.
void delete_link(void* hold);

// The hold inside a link; NULL for any other storage.
DLX_INLINE const StorageHold* linked_hold(c10::StorageImpl& storage) noexcept {
  return storage._mutable_data_ptr_no_checks().cast_context<StorageHold>(delete_link);
}

// A link dangles once its source's storage has moved. Only Describer::describe() checks for that,
// so the tuned borrows leave a link to it. A tuned export takes only torch's own allocations.
DLX_INLINE bool is_link(c10::StorageImpl& storage) noexcept {
  return DLX_UNLIKELY(!storage.resizable()) && linked_hold(storage) != nullptr;
}

}  // namespace torch_dlpack_ext
