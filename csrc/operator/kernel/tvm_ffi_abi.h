// The part of tvm-ffi's C ABI that the direct route uses. tvm-ffi is optional, so its header is
// not; _operator/kernels/tvm.py lists the releases that these declarations are known to fit.
#pragma once

#include <cstddef>
#include <cstdint>

#include <dlx/core/abi.h>

namespace torch_dlpack_ext::op::ffi {

enum TypeIndex : int32_t {
  kNone = 0,
  kInt = 1,
  kBool = 2,
  kFloat = 3,
  kDataType = 5,
  kFirstObject = 64,
  kTensor = 70,
};

struct Object {
  static constexpr uint64_t kOneStrongAndOneWeak = (uint64_t{1} << 32) | 1;
  static constexpr int kLastStrongDied = 1;
  static constexpr int kLastWeakDied = 2;

  uint64_t counts;
  int32_t type;
  uint32_t padding;
  void (*deleter)(void* self, int what_died);
};

struct Any {
  int32_t type;
  uint32_t padding;
  union {
    int64_t integer;
    double real;
    Object* object;
    DLDataType dtype;
  };
};

struct Function {
  Object header;
  int (*call)(void* self, const Any* args, int32_t count, Any* result);
};

struct Bytes {
  const char* data;
  size_t size;
};

using Allocator = decltype(DLPackExchangeAPI::managed_tensor_allocator);

// In the order of SYMBOLS in _operator/kernels/tvm.py.
struct Library {
  int (*release)(Object* object);
  int (*set_stream)(int32_t device_type, int32_t device_id, void* stream, void** previous);
  int (*set_allocator)(Allocator allocator, int globally, Allocator* previous);
  int (*make_string)(const Bytes* text, Any* out);
  int (*export_tensor)(Object* tensor, DLManagedTensorVersioned** out);
};

}  // namespace torch_dlpack_ext::op::ffi
