// The part of tvm-ffi's C ABI that we use. tvm-ffi is optional, so its header is not included.
// _torch_dlpack_ext/tvm_ffi_calls.py lists the releases that these declarations are known to fit.
#pragma once

#include <cstddef>
#include <cstdint>

#include <dlx/core/abi.h>

namespace torch_dlpack_ext::ffi {

enum TypeIndex : int32_t {
  kNone = 0,
  kInt = 1,
  kBool = 2,
  kFloat = 3,
  kDataType = 5,
  kDevice = 6,
  kSmallString = 11,
  kFirstObject = 64,
  kString = 65,
  kTensor = 70,
  kArray = 71,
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
  uint32_t small_length;  // of a small string, and otherwise 0
  union {
    int64_t integer;
    double real;
    Object* object;
    DLDevice device;
    char small[8];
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

struct String {
  Object header;
  Bytes text;
};

using Allocator = decltype(DLPackExchangeAPI::managed_tensor_allocator);

// In the order in which tvm_ffi_calls.py packs them.
struct Library {
  int (*release)(Object* object);
  int (*set_stream)(int32_t device_type, int32_t device_id, void* stream, void** previous);
  int (*set_allocator)(Allocator allocator, int globally, Allocator* previous);
  int (*make_string)(const Bytes* text, Any* out);
  int (*export_tensor)(Object* tensor, DLManagedTensorVersioned** out);
  Function* make_array;
  Function* size_of_array;
  Function* item_of_array;
  Function* first_gpu_in;  // NULL in a release whose containers carry no table
};

}  // namespace torch_dlpack_ext::ffi
