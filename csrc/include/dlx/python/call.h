// One kernel call: its arguments, its stream and its outputs, in the caller's framework.
#pragma once

#include "object.h"

#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <optional>
#include <utility>

#include "../core/abi.h"
#include "../core/host.h"
#include "../core/requirements.h"
#include "../core/tensor.h"
#include "consumer.h"
#include "gil.h"
#include "loan.h"
#include "plain_array.h"
#include "stream.h"
#include "table.h"

DLX_BEGIN_NAMESPACE
namespace python {

namespace detail {
class Argument;
}

// Lives on the stack of a C API function, which keeps the arguments alive.
class Call {
 public:
  // The caller's framework is that of the first tensor with a table, else of the first tensor.
  DLX_INLINE explicit Call(std::initializer_list<PyObject*> tensors) {
    for (PyObject* tensor : tensors) {
      if (DLX_UNLIKELY(tensor == nullptr)) continue;  // an optional argument that was left out
      table_ = Table::of(tensor);
      if (table_ || caller_ == Py_None) caller_ = tensor;
      if (table_) break;
    }
    stream_ = Stream::current(table_);
    stream_.array_ = caller_;
  }

  // Device data is ready on stream(), also where it comes from another framework.
  DLX_INLINE Borrow borrow(PyObject* object, const Requirements& requirements = {}) const {
    check_gil("borrow");
    return {object, requirements, table_, stream_, loans_};
  }

  // The stream to launch on. The framework is asked once, and never about host memory.
  // Refuses a framework that does not tell, such as JAX: its later work would not wait.
  void* stream(DLDevice device) const {
    if (is_host(device.device_type)) return nullptr;
    std::optional<GilLock> locked;
    if (DLX_UNLIKELY(is_unlocked_)) locked.emplace();
    void* handle = stream_.handle(device);
    if (DLX_UNLIKELY(stream_.is_guess_ && is_gpu(device.device_type))) {
      fail(ErrorKind::kBuffer, detail::type_name(caller_), " does not tell its stream on ",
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
    const auto rank = static_cast<int32_t>(std::size(shape));
    const DLTensor prototype{nullptr, device, rank, dtype, const_cast<int64_t*>(sizes), nullptr, 0};
    return table_.can_allocate() ? table_.allocate(prototype) : allocate_host(prototype);
  }

  // The tensor as an array of the caller's framework.
  Ref result(Tensor tensor) const {
    check_gil("result");
    if (!table_.can_import()) return detail::deliver(std::move(tensor), caller_);
    const detail::FoundTable& found = detail::find_table(caller_);
    if (!found.is_of_the_kit || found.api != table_.raw()) {
      return table_.import_no_sync(std::move(tensor));
    }
    // Without a stand-in, the table recognises what it has allocated, and the array can grow.
    DLManagedTensorVersioned* managed = tensor.release();
    void* object = nullptr;
    if (DLX_UNLIKELY(table_.raw()->managed_tensor_to_py_object_no_sync(managed, &object) != 0)) {
      PythonError error;
      Tensor::adopt(managed);
      throw std::move(error);
    }
    return Ref::steal(static_cast<PyObject*>(object));
  }

  // What release_gil() returns.
  class Unlocked {
   public:
    Unlocked(const Unlocked&) = delete;
    Unlocked& operator=(const Unlocked&) = delete;
    // Python ends a daemon thread here at shutdown, by unwinding.
    ~Unlocked() noexcept(false) {  // NOLINT(*-allow-exceptions)
      if (released_ == nullptr) return;
      PyEval_RestoreThread(released_);
      call_.is_unlocked_ = false;
    }

   private:
    friend class Call;
    explicit Unlocked(const Call& call) : call_(call) {
      if (!std::exchange(call.is_unlocked_, true)) released_ = PyEval_SaveThread();
    }

    const Call& call_;
    PyThreadState* released_ = nullptr;
  };

  // Releases the GIL while the result lives. Meanwhile allocate(), stream() and all that was
  // borrowed work, but borrow() and result() throw. Each Borrow first takes hold of its memory, and
  // gets a shape and strides of its own: ask it for those again, rather than keeping earlier ones.
  [[nodiscard]] Unlocked release_gil() const {
    Borrow::hold_all(loans_);
    return Unlocked(*this);
  }

 private:
  friend class detail::Argument;

  DLX_INLINE void check_gil(const char* method) const {
    if (DLX_UNLIKELY(is_unlocked_)) {
      fail(ErrorKind::kRuntime, "Call::", method,
           "() needs the GIL; call it outside the scope of release_gil()");
    }
  }

  PyObject* caller_ = Py_None;
  Table table_;
  Stream stream_;
  detail::Loan loans_;
  mutable bool is_unlocked_ = false;
};

}  // namespace python
DLX_END_NAMESPACE
