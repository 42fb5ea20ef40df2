// Refusals, and torch's exceptions in the table's terms.
#pragma once

#include <dlx/python/object.h>

#include <string>
#include <utility>

#include <dlx/core/error.h>

namespace torch_dlpack_ext {

// A BufferError. The message gives the cause, the value at fault and the remedy, on one line.
template <class... Parts>
[[noreturn]] DLX_INLINE void refuse(Parts... parts) {
  dlx::fail(dlx::ErrorKind::kBuffer, std::move(parts)...);
}

// Inside a catch block: throws torch's exception again as one line of `kind`, or as kMemory if
// memory ran out. Our own exceptions pass unchanged.
[[noreturn]] DLX_COLD void rethrow_as(dlx::ErrorKind kind, const char* action);

// The same where the GIL is held. Running out of memory becomes a torch.OutOfMemoryError.
[[noreturn]] DLX_COLD void rethrow_as_refusal(const char* action,
                                              dlx::ErrorKind kind = dlx::ErrorKind::kBuffer);

// The same for the error that torch has put in place of a tensor's memory.
[[noreturn]] DLX_COLD void rethrow_as_stale();

// Throws the class of that name in errors.py. Needs the GIL.
[[noreturn]] DLX_COLD void raise_error(const char* name, const std::string& message);

}  // namespace torch_dlpack_ext
