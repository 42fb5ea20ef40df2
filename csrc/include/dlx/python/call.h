// One kernel call: its arguments, its stream and its outputs, in the caller's framework.
#pragma once

#include "object.h"

#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <utility>

#include "../abi.h"
#include "../host.h"
#include "../requirements.h"
#include "../tensor.h"
#include "carrier.h"
#include "consumer.h"
#include "stream.h"
#include "table.h"

DLX_BEGIN_NAMESPACE
namespace python {

// Lives on the stack of a C API function, which keeps the arguments alive.
class Call {
 public:
  // The caller's framework is that of the first tensor with a table, else of the first tensor.
  DLX_INLINE explicit Call(std::initializer_list<PyObject*> tensors) {
    for (PyObject* tensor : tensors) {
      table_ = Table::of(tensor);
      if (table_ || caller_ == Py_None) caller_ = tensor;
      if (table_) break;
    }
    stream_ = Stream::current(table_);
    stream_.array_ = caller_;
  }

  // Device data is ready on stream(), also where it comes from another framework.
  DLX_INLINE Borrow borrow(PyObject* object, const Requirements& requirements = {}) const {
    return {object, requirements, table_, stream_};
  }

  // The stream to launch on. The framework is asked once, and never about host memory.
  // Refuses a framework that does not tell, such as JAX: its later work would not wait.
  void* stream(DLDevice device) const {
    void* handle = stream_.handle(device);
    if (DLX_UNLIKELY(stream_.is_guess_ && is_gpu(device.device_type))) {
      fail(ErrorKind::kBuffer, Py_TYPE(caller_)->tp_name, " does not tell its stream on ",
           to_string(device), "; launch on the default stream, where borrowed data is ready, ",
           "and synchronise before returning");
    }
    return handle;
  }

  // Uninitialised and contiguous. A framework without an allocator gets CPU outputs only.
  // `shape` is a contiguous range of int64_t.
  template <class Range = std::initializer_list<int64_t>>
  Tensor allocate(const Range& shape, DLDataType dtype, DLDevice device) const {
    detail::check_rank(static_cast<int64_t>(std::size(shape)));
    const int64_t* sizes = std::data(shape);
    DLTensor prototype{};
    prototype.device = device;
    prototype.ndim = static_cast<int32_t>(std::size(shape));
    prototype.dtype = dtype;
    prototype.shape = const_cast<int64_t*>(sizes);
    return table_.can_allocate() ? table_.allocate(prototype) : allocate_host(prototype);
  }

  // The tensor as an array of the caller's framework.
  Ref result(Tensor tensor) const {
    return table_.can_import() ? table_.import_no_sync(std::move(tensor))
                               : detail::deliver(std::move(tensor), caller_);
  }

 private:
  PyObject* caller_ = Py_None;
  Table table_;
  Stream stream_;
};

}  // namespace python
DLX_END_NAMESPACE
