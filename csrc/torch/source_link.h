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

// The hold inside a link; NULL for any other storage.
const StorageHold* linked_hold(c10::StorageImpl& storage) noexcept;

}  // namespace torch_dlpack_ext
