// A producer's exchange table, with a safe method for each slot.
#pragma once

#include "object.h"

#include <atomic>
#include <cstring>
#include <optional>
#include <utility>

#include "../core/abi.h"
#include "../core/device.h"
#include "../core/error.h"
#include "../core/tensor.h"
#include "../core/view.h"
#include "lookup.h"

DLX_BEGIN_NAMESPACE
namespace python {

namespace detail {

// A stand-in for a tensor that is being handed to a producer. Producers disagree on who frees
// after a failed import, so the stand-in lives until both sides are done with it.
class Handover {
 public:
  explicit Handover(Tensor tensor) : tensor_(Tensor::adopt(tensor.release())) {
    const View view = tensor_.view();
    managed_ = {version_for(view.raw()), this,
                [](DLManagedTensorVersioned* managed) {
                  static_cast<Handover*>(managed->manager_ctx)->leave();
                },
                view.flags(), view.raw()};
  }

  DLManagedTensorVersioned* managed() noexcept { return &managed_; }

  // The producer or the caller no longer needs the stand-in.
  void leave() noexcept {
    if (sides_.fetch_sub(1, std::memory_order_acq_rel) == 1) delete this;
  }

  // The import failed, so the producer is done whether it called the deleter or not.
  void abandon() noexcept { delete this; }

 private:
  Tensor tensor_;
  DLManagedTensorVersioned managed_{};
  std::atomic<int> sides_{2};
};

// An allocator's SetError; `context` is a std::optional<Error>.
inline void record_error(void* context, const char* kind, const char* message) noexcept {
  const auto is = [kind](const char* name) { return kind && std::strcmp(kind, name) == 0; };
  const ErrorKind known = is("MemoryError")   ? ErrorKind::kMemory
                          : is("ValueError")  ? ErrorKind::kValue
                          : is("TypeError")   ? ErrorKind::kType
                          : is("BufferError") ? ErrorKind::kBuffer
                                              : ErrorKind::kRuntime;
  auto& error = *static_cast<std::optional<Error>*>(context);
  try {
    error.emplace(known, message != nullptr ? message : "the allocator failed");
  } catch (const std::bad_alloc&) {
    error.reset();
  }
}

}  // namespace detail

// Pointer-sized, and valid for the life of the process. No method synchronises a stream.
// All but allocate() need the GIL.
class Table {
 public:
  Table() noexcept = default;
  explicit Table(const DLPackExchangeAPI* api) noexcept : api_(api) {}

  // Empty where the type has no table of a compatible version. A malformed attribute throws.
  DLX_INLINE static Table of(PyTypeObject* type) {
    return Table(detail::TableCache::find(type).api);
  }
  DLX_INLINE static Table of(PyObject* object) { return Table(detail::find_table(object).api); }

  explicit operator bool() const noexcept { return api_ != nullptr; }
  const DLPackExchangeAPI* raw() const noexcept { return api_; }

  bool can_borrow() const noexcept { return has(&Api::dltensor_from_py_object_no_sync); }
  bool can_export() const noexcept { return has(&Api::managed_tensor_from_py_object_no_sync); }
  bool can_import() const noexcept { return has(&Api::managed_tensor_to_py_object_no_sync); }
  bool can_allocate() const noexcept { return has(&Api::managed_tensor_allocator); }

  // `object` must be of the type that the table was found on. The view is valid until Python
  // code runs again, and read-only because this slot carries no flags.
  View borrow_no_sync(PyObject* object) const {
    DLTensor tensor;
    check(slot(&Api::dltensor_from_py_object_no_sync, "borrow")(object, &tensor));
    return View(tensor, kReadOnly);
  }

  // An owning export. `object` must be of the type that the table was found on.
  DLX_INLINE Tensor export_no_sync(PyObject* object) const {
    DLManagedTensorVersioned* managed = nullptr;
    const int code = slot(&Api::managed_tensor_from_py_object_no_sync, "export")(object, &managed);
    check(code != 0 || managed == nullptr ? -1 : 0);
    return Tensor::adopt(managed);
  }

  // Makes an object of the producer's own type. The tensor is freed once, whether or not a
  // producer that fails calls the deleter before it returns.
  Ref import_no_sync(Tensor tensor) const {
    const auto import = slot(&Api::managed_tensor_to_py_object_no_sync, "import");
    auto* handover = new detail::Handover(std::move(tensor));
    void* object = nullptr;
    if (DLX_UNLIKELY(import(handover->managed(), &object) != 0 || object == nullptr)) {
      PythonError error;
      handover->abandon();
      throw std::move(error);
    }
    handover->leave();
    return Ref::steal(static_cast<PyObject*>(object));
  }

  // Uses the prototype's dtype, ndim, shape and device.
  Tensor allocate(DLTensor prototype) const {
    DLManagedTensorVersioned* managed = nullptr;
    std::optional<Error> error;
    const auto allocator = slot(&Api::managed_tensor_allocator, "allocator");
    if (DLX_UNLIKELY(allocator(&prototype, &managed, &error, detail::record_error) != 0 ||
                     managed == nullptr)) {
      if (error) throw std::move(*error);
      fail(ErrorKind::kRuntime, "the producer's allocator failed without saying why");
    }
    return Tensor::adopt(managed);
  }

  // NULL is the default stream. The producer is not asked about host memory.
  void* current_stream(DLDevice device) const {
    void* stream = nullptr;
    if (is_host(device.device_type)) return stream;
    check(slot(&Api::current_work_stream, "stream")(device.device_type, device.device_id, &stream));
    return stream;
  }

 private:
  using Api = DLPackExchangeAPI;

  template <class Slot>
  bool has(Slot Api::* member) const noexcept {
    return api_ != nullptr && api_->*member != nullptr;
  }

  template <class Slot>
  DLX_INLINE Slot slot(Slot Api::* member, const char* name) const {
    if (DLX_UNLIKELY(!has(member))) {
      fail(ErrorKind::kBuffer, "the producer has no exchange table with the ", name,
           " slot; use its __dlpack__");
    }
    return api_->*member;
  }

  DLX_INLINE static void check(int code) {
    if (DLX_UNLIKELY(code != 0)) throw PythonError();
  }

  const DLPackExchangeAPI* api_ = nullptr;
};

}  // namespace python
DLX_END_NAMESPACE
