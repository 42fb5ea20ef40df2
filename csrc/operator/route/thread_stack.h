// How much of the running thread's C stack is left.
//
// Python counts frames, and torch's dispatcher uses far more stack for each than Python allows for.
// So runaway recursion through an operator can overflow a small stack, such as Windows gives every
// thread, before Python raises.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef _WIN32
// Declared by hand, which keeps the macros of <windows.h> away from torch's dispatcher headers.
extern "C" __declspec(dllimport) void __stdcall GetCurrentThreadStackLimits(uintptr_t* low,
                                                                            uintptr_t* high);
#else
#include <pthread.h>
#endif

namespace torch_dlpack_ext::op {

// The address towards which the stack grows. 0 if the system does not say.
inline uintptr_t find_end_of_stack() noexcept {
#if defined(_WIN32)
  uintptr_t low = 0;
  uintptr_t high = 0;
  GetCurrentThreadStackLimits(&low, &high);
  return low;
#elif defined(__APPLE__)
  return reinterpret_cast<uintptr_t>(pthread_get_stackaddr_np(pthread_self())) -
         pthread_get_stacksize_np(pthread_self());
#else
  pthread_attr_t attributes;
  if (pthread_getattr_np(pthread_self(), &attributes) != 0) return 0;
  void* low = nullptr;
  size_t size = 0;
  pthread_attr_getstack(&attributes, &low, &size);
  pthread_attr_destroy(&attributes);
  return reinterpret_cast<uintptr_t>(low);
#endif
}

inline bool is_stack_nearly_full() noexcept {
  // Enough for one more call through the dispatcher, and for raising an error from it.
  constexpr uintptr_t kReserve = uintptr_t{128} * 1024;
  static thread_local uintptr_t end = find_end_of_stack();
  const char here = 0;
  const auto is_near_end = [&] { return reinterpret_cast<uintptr_t>(&here) - end < kReserve; };
  if (is_near_end()) end = find_end_of_stack();  // setrlimit() may have moved it
  return is_near_end();
}

}  // namespace torch_dlpack_ext::op
