// What we know of tvm-ffi's Python half. tvm_ffi_calls.py finds it all, and checks each layout.
#pragma once

#include "../torch/internals.h"

#include <atomic>
#include <cstdint>

#include "../torch/untraced.h"
#include "tvm_ffi_abi.h"

namespace torch_dlpack_ext {

// How each of tvm-ffi's objects begins in Python.
struct FfiWrapper {
  DLX_INLINE static FfiWrapper& of(PyObject* object) noexcept {
    return *reinterpret_cast<FfiWrapper*>(object);
  }

  PyObject base;
  ffi::Object* handle;
  union {
    int releases_gil;                // of a function
    const DLPackExchangeAPI* table;  // of a container, for the tensors that it hands out
  };
};

// Set once by know_tvm_ffi(), and never freed. Every function needs the GIL.
struct TvmFfi {
  // How tvm-ffi passes the objects of a class. As Kind in tvm_ffi_calls.py.
  enum class Kind : uint8_t {
    kOther,
    kTensor,
    kInt,
    kFloat,
    kTuple,
    kObject,
    kContainer,
    kConstant,
    kHolder
  };

  // It is asked once for each class, as tvm-ffi decides once. It keeps the class alive.
  DLX_INLINE static Kind kind_of(PyTypeObject* type) {
    const auto address = reinterpret_cast<uint64_t>(type);
    const uint64_t entry = kinds[home_of(address)].load(std::memory_order_relaxed);
    return entry >> 8 == address ? static_cast<Kind>(entry) : find_kind(type);
  }

  static inline ffi::Library library;
  static inline PyTypeObject* function_type = nullptr;
  static inline ternaryfunc own_call = nullptr;  // that class's, as tvm-ffi has it
  static inline PyObject* relay = nullptr;       // a function that runs relay_outcome()
  static inline PyObject* judge = nullptr;       // takes a class, and returns its Kind
  static inline PyObject* pack = nullptr;        // gives the bytes of a dtype's or a device's Any
  // An open hash table. Each entry has a class's address, and its Kind in the lowest byte.
  static inline std::atomic<uint64_t> kinds[1024 + 8];

 private:
  DLX_INLINE static size_t home_of(uint64_t address) noexcept {
    return address * uint64_t{0x9E37'79B9'7F4A'7C15} >> 54;
  }

  DLX_NOINLINE static Kind find_kind(PyTypeObject* type) {
    const auto address = reinterpret_cast<uint64_t>(type);
    std::atomic<uint64_t>* entry = kinds + home_of(address);
    for (const auto* last = entry + 8; entry != last && entry->load() != 0; ++entry) {
      if (const uint64_t found = entry->load(); found >> 8 == address)
        return static_cast<Kind>(found);
    }
    const auto answer = call_untraced(judge, &type->ob_base.ob_base);
    const auto kind = static_cast<uint8_t>(PyLong_AsLong(answer.get()));
    entry->store(address << 8 | kind);
    return static_cast<Kind>(kind);
  }
};

}  // namespace torch_dlpack_ext
