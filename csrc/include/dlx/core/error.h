// The one exception that the kit throws.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "config.h"

DLX_BEGIN_NAMESPACE

// Named after the Python exception that each becomes.
enum class ErrorKind : uint8_t { kBuffer, kType, kValue, kMemory, kRuntime };

// python::guard() turns it into the Python exception that kind() names.
class Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}

  ErrorKind kind() const noexcept { return kind_; }

 private:
  ErrorKind kind_;
};

namespace detail {

// tvm-ffi would turn a kind that it does not know, such as BufferError, into RuntimeError.
constexpr const char* name_in_tvm_ffi(ErrorKind kind) noexcept {
  constexpr const char* kNames[] = {"ValueError", "TypeError", "ValueError", "MemoryError",
                                    "RuntimeError"};
  return kNames[static_cast<int>(kind)];
}

template <class Part>
void append(std::string& text, const Part& part) {
  if constexpr (std::is_integral_v<Part>) {
    text += std::to_string(part);
  } else {
    text += part;
  }
}

}  // namespace detail

// Throws an Error whose message joins strings and integers.
// By value, so that a hot caller need not keep its variables in memory.
template <class... Parts>
[[noreturn]] DLX_COLD void fail(ErrorKind kind, Parts... parts) {  // NOLINT(*-value-param)
  std::string message;
  (detail::append(message, parts), ...);
  throw Error(kind, message);
}

DLX_END_NAMESPACE
