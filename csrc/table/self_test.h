// Shows, before the table is attached, that this library and the running torch agree.
#pragma once

#include <dlx/python/object.h>

namespace torch_dlpack_ext {

// Throws where they do not. Returns a new tensor, for the tests of the library's other parts.
dlx::python::Ref test_table();

}  // namespace torch_dlpack_ext
