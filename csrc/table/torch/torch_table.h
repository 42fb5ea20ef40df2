// The exchange table for torch.Tensor.
#pragma once

#include "internals.h"

#include <dlx/python/table.h>

namespace torch_dlpack_ext {

// Fills the lookup tables that the slots use. Needs the GIL and an imported torch; repeatable.
void initialize();

dlx::python::Table table() noexcept;
// The same, for hot paths.
inline const DLPackExchangeAPI* published_table = nullptr;
dlx::python::Ref table_capsule();

}  // namespace torch_dlpack_ext

// The table's address, or 0 where torch cannot be imported. Callable with or without the GIL.
extern "C" Py_EXPORTED_SYMBOL int64_t TorchDLPackExchangeAPIPtr();
