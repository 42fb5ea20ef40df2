// The stream on which a consumer will use device data.
#pragma once

#include "table.h"

#include "../abi.h"
#include "../device.h"

DLX_BEGIN_NAMESPACE
namespace python {

// The device's default stream, unless made by one of the functions below.
class Stream {
 public:
  Stream() noexcept = default;

  // A cudaStream_t or hipStream_t.
  static Stream native(void* handle) noexcept {
    Stream stream;
    stream.handle_ = handle;
    return stream;
  }

  // The current stream of the table's framework, asked for at the first use.
  static Stream current(Table table) noexcept {
    Stream stream;
    stream.table_ = table;
    return stream;
  }

  // Opts out of the stream exchange: the caller orders the work itself.
  static Stream no_sync() noexcept {
    Stream stream;
    stream.synchronizes_ = false;
    return stream;
  }

  bool synchronizes() const noexcept { return synchronizes_; }

  void* handle(DLDevice device) const {
    if (is_host(device.device_type)) return nullptr;
    if (table_ && !same(device, asked_for_)) {
      handle_ = table_.current_stream(device);
      asked_for_ = device;
    }
    return handle_;
  }

 private:
  Table table_;
  mutable void* handle_ = nullptr;
  mutable DLDevice asked_for_ = kCpu;
  bool synchronizes_ = true;
};

}  // namespace python
DLX_END_NAMESPACE
