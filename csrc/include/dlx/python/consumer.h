// Any Python object as a tensor: through its table, else __dlpack__, else as a capsule.
#pragma once

#include "object.h"

#include <utility>

#include "../core/device.h"
#include "../core/error.h"
#include "../core/layout.h"
#include "../core/requirements.h"
#include "../core/tensor.h"
#include "../core/view.h"
#include "capsule.h"
#include "guard.h"
#include "loan.h"
#include "lookup.h"
#include "request.h"
#include "stock_torch.h"
#include "stream.h"
#include "table.h"

DLX_BEGIN_NAMESPACE
namespace python {

// After the table's `refusal`: __dlpack__ if that is allowed, keeping both errors if it fails too.
DLX_COLD inline Tensor ask_after_refusal(PyObject* object, const PythonError& refusal,
                                         const Stream& stream, const ExportOptions& options) {
  if (!refusal.allows_fallback() || !has_dlpack_method(object)) throw PythonError(refusal);
  try {
    return ask_for_tensor(object, stream, options);
  } catch (...) {
    raise_in_python();
  }
  PythonError second;
  second.follow(refusal);
  throw std::move(second);
}

namespace detail {

inline bool same_memory(const View& left, const View& right) {
  return same(left.device(), right.device()) &&
         (left.address() == right.address() || left.element_count() == 0);
}

// `exported` came from `table`, which orders nothing, and must be ready on `stream`.
DLX_NOINLINE inline Tensor synchronized(PyObject* object, Table table, Tensor exported,
                                        const Stream& stream, const ExportOptions& options) {
  const DLDevice device = exported.view().device();
  const auto on_that_stream = [&] {
    return table.raw()->current_work_stream != nullptr &&
           table.current_stream(device) == stream.handle(device);
  };
  if (!has_dlpack_method(object)) {
    if (on_that_stream()) return exported;
    fail(ErrorKind::kBuffer, detail::type_name(object), " has data on another stream of ",
         to_string(device),
         " and no __dlpack__ to wait with; use its stream, or Stream::no_sync()");
  }
  try {
    Tensor ordered = ask_for_tensor(object, stream, options);
    // __dlpack__ was called only to order the streams. Keep the table's export, because torch's
    // capsule dangles once its tensor is pointed at other memory.
    return same_memory(ordered.view(), exported.view()) ? std::move(exported) : std::move(ordered);
  } catch (const PythonError& refusal) {
    // The protocol refuses more than a table does, such as a tensor that requires grad.
    if (!refusal.matches(PyExc_BufferError) || !on_that_stream()) throw;
  }
  return exported;
}

// These frameworks' arrays are immutable, but arrive without the read-only flag.
DLX_NOINLINE inline void check_not_immutable(PyObject* object) {
  if (derives_from(object, "jaxlib.") || derives_from(object, "tensorflow.")) {
    fail(ErrorKind::kBuffer, "expected a writable tensor, got an immutable ", type_name(object),
         "; return the result instead");
  }
}

}  // namespace detail

// The step of take() before its checks: through `table` if that can export, else as the object
// allows. `in_order` says that `stream` is the table's own current stream, or that nobody asked for
// order.
DLX_INLINE Tensor take_unchecked(PyObject* object, Table table, const Stream& stream, bool in_order,
                                 const ExportOptions& options = {}) {
  if (!table.can_export()) {
    return PyCapsule_CheckExact(object) ? from_capsule(object)
                                        : ask_for_tensor(object, stream, options);
  }
  Tensor tensor;
  try {
    tensor = table.export_no_sync(object);
  } catch (const PythonError& refusal) {
    return ask_after_refusal(object, refusal, stream, options);
  }
  if (in_order || is_host(tensor.view().device().device_type)) return tensor;
  return detail::synchronized(object, table, std::move(tensor), stream, options);
}

namespace detail {

// As take_unchecked(), but nothing that another thread does to `object` frees the result's memory.
// `found` is a copy, because the cache may change meanwhile.
DLX_NOINLINE inline Tensor take_held(PyObject* object, FoundTable found, const Stream& stream,
                                     bool in_order) {
  // Setting up may run Python code, which must not come between an export and its hold.
  if (found.is_stock_torch) StockTorch::prepare();
  Tensor tensor = take_unchecked(object, Table(found.api), stream, in_order);
  return found.is_stock_torch ? StockTorch::secure(object, std::move(tensor)) : std::move(tensor);
}

// Tells the array's framework that a kernel is about to write to it. `slot` may be NULL.
DLX_INLINE void note_write(WriteSlot slot, PyObject* object) {
  if (slot != nullptr && DLX_UNLIKELY(slot(object) != 0)) throw PythonError();
}

}  // namespace detail

// A validated tensor to keep. Device data is ready on `stream`.
// Requiring writable() counts as a write: it bumps the version of a torch tensor.
inline Tensor take(PyObject* object, const Requirements& requirements = {},
                   const Stream& stream = {}) {
  const detail::FoundTable found = detail::find_table(object);
  Tensor tensor = detail::take_held(object, found, stream, !stream.synchronizes());
  if (requirements.needs_writable()) detail::check_not_immutable(object);
  requirements.check(tensor.valid_view());
  if (requirements.needs_writable()) detail::note_write(found.note_write, object);
  return tensor;
}

// A view of an argument for the length of a call, while nothing changes the object. One from
// Call::borrow() also outlasts what other threads do to the object once the Call lets them run.
// It is read-only unless writable() is required, which counts as a write as in take().
// Device data is ready on the current stream of the object's table, else on the default stream.
class Borrow : public View, detail::DiesWithStatement, detail::Loan {
 public:
  DLX_INLINE explicit Borrow(PyObject* object, const Requirements& requirements = {}) {
    const Table table = Table::of(object);
    fill(object, requirements, table, Stream::current(table), nullptr);
  }

  // NOLINTBEGIN(bugprone-derived-method-shadowing-base-method)
  Extents shape() const& noexcept { return View::shape(); }
  Extents strides() const& noexcept { return View::strides(); }
  // These die with a temporary Borrow, so keeping one draws a warning.
  detail::TemporaryExtents shape() const&& noexcept {
    return detail::TemporaryExtents(View::shape());
  }
  detail::TemporaryExtents strides() const&& noexcept {
    return detail::TemporaryExtents(View::strides());
  }
  // NOLINTEND(bugprone-derived-method-shadowing-base-method)

 private:
  friend class Call;

  DLX_INLINE Borrow(PyObject* object, const Requirements& requirements, Table caller,
                    const Stream& stream, const Loan& loans) {
    fill(object, requirements, caller, stream, &loans);
  }

  // `loans` is NULL outside a Call.
  DLX_INLINE void fill(PyObject* object, const Requirements& requirements, Table caller,
                       const Stream& stream, const Loan* loans) {
    const detail::FoundTable& found = detail::find_table(object);
    // The borrow slot carries no flags, so it cannot tell whether memory is writable.
    if (DLX_UNLIKELY(found.api != caller.raw() || found.borrow == nullptr ||
                     requirements.needs_writable())) {
      return own(object, found, requirements, caller, stream, loans);
    }
    if (DLX_UNLIKELY(found.borrow(object, &tensor_) != 0)) {
      own_after_refusal(object, stream, loans);
    } else {
      detail::check_header(tensor_);
      if (loans != nullptr) lend(object, *loans);
    }
    flags_ |= kReadOnly;
    requirements.check(*this);
  }

  DLX_NOINLINE void own(PyObject* object, detail::FoundTable found, Requirements requirements,
                        Table caller, const Stream& stream, const Loan* loans) {
    const bool writes = requirements.needs_writable();
    // An export from the caller's own table runs no Python code, unless torch must be asked.
    const bool is_quiet =
        found.api == caller.raw() && (writes ? found.borrow_to_write : found.borrow) != nullptr;
    if (loans != nullptr && !is_quiet) hold_all(*loans);
    if (writes && found.api == nullptr) detail::check_not_immutable(object);
    hold(detail::take_held(object, found, stream, found.api == caller.raw()));
    if (!writes) flags_ |= kReadOnly;
    requirements.check(*this);
    if (writes) detail::note_write(found.note_write, object);
  }

  DLX_COLD void own_after_refusal(PyObject* object, const Stream& stream, const Loan* loans) {
    const PythonError refusal;
    if (loans != nullptr) hold_all(*loans);
    hold(ask_after_refusal(object, refusal, stream, {}));
  }

  void hold(Tensor tensor) {
    owned_ = std::move(tensor);
    static_cast<View&>(*this) = owned_.valid_view();
  }

  // Gives each Borrow of a Call that holds nothing an export, before other threads can run.
  static void hold_all(const Loan& loans) {
    loans.settle_others([](Loan& loan, PyObject* object) {
      auto& borrow = static_cast<Borrow&>(loan);
      borrow.owned_ = Table::of(object).export_no_sync(object);
      borrow.tensor_ = borrow.owned_.view().raw();
    });
  }

  Tensor owned_;
};

}  // namespace python
DLX_END_NAMESPACE
