// Trial deletion, as Python's collector does it, with the references that torch hides from it.
#pragma once

#include "compat.h"

#include <unordered_map>
#include <vector>

namespace torch_dlpack_ext {

// Storages, each with the Python object that it holds.
using HiddenReferences = std::unordered_map<c10::StorageImpl*, PyObject*>;

// Those of the storages that nothing reaches but through these references. The caller has one
// reference to each, which is not counted. In doubt, a storage is reachable. Needs the GIL, and
// runs no Python code.
std::vector<c10::StorageImpl*> find_unreachable(const HiddenReferences& hidden);

}  // namespace torch_dlpack_ext
