// At shutdown, Python ends a daemon thread that asks for the GIL by unwinding its stack.
// Our destructors there would need the GIL.
#pragma once

#include <chrono>
#include <exception>
#include <thread>

#include <dlx/core/config.h>

namespace torch_dlpack_ext {

// What `body` throws. Where Python is ending this thread at shutdown, it never returns.
template <class Body>
DLX_INLINE std::exception_ptr error_of(const Body& body) noexcept {
  try {
    body();
    return nullptr;
  } catch (...) {
    // The unwinding with which Python ends a thread is no C++ exception, and must not go on.
    while (!std::current_exception()) std::this_thread::sleep_for(std::chrono::hours(1));
    return std::current_exception();
  }
}

}  // namespace torch_dlpack_ext
