// Any Python object as a tensor: through its table, else __dlpack__, else as a capsule.
#pragma once

#include "object.h"

#include <cstdint>
#include <utility>

#include "../device.h"
#include "../error.h"
#include "../layout.h"
#include "../requirements.h"
#include "../tensor.h"
#include "../view.h"
#include "capsule.h"
#include "guard.h"
#include "request.h"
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
    // The capsule only orders: torch's dangles once its tensor is pointed at other memory.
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

// A validated tensor to keep. Device data is ready on `stream`.
inline Tensor take(PyObject* object, const Requirements& requirements = {},
                   const Stream& stream = {}) {
  Tensor tensor = take_unchecked(object, Table::of(object), stream, !stream.synchronizes());
  if (requirements.needs_writable()) detail::check_not_immutable(object);
  requirements.check(tensor.valid_view());
  return tensor;
}

// A view of an argument for the length of a call, while nothing changes the object.
// It is read-only unless writable() is required: the fastest slot carries no flags.
// Device data is ready on the current stream of the object's table, else on the default stream.
class Borrow : public View, detail::DiesWithStatement {
 public:
  DLX_INLINE explicit Borrow(PyObject* object, const Requirements& requirements = {}) {
    const Table table = Table::of(object);
    fill(object, table, requirements, Stream::current(table), true);
  }

  Extents shape() const& noexcept { return View::shape(); }
  Extents strides() const& noexcept { return View::strides(); }
  // These die with a temporary Borrow, so keeping one draws a warning.
  detail::TemporaryExtents shape() const&& noexcept {
    return detail::TemporaryExtents(View::shape());
  }
  detail::TemporaryExtents strides() const&& noexcept {
    return detail::TemporaryExtents(View::strides());
  }

 private:
  friend class Call;

  DLX_INLINE Borrow(PyObject* object, const Requirements& requirements, Table caller,
                    const Stream& stream) {
    const Table table = Table::of(object);
    fill(object, table, requirements, stream, table.raw() == caller.raw());
  }

  DLX_INLINE void fill(PyObject* object, Table table, const Requirements& requirements,
                       const Stream& stream, bool in_order) {
    if (DLX_UNLIKELY(!in_order || !table.can_borrow() || requirements.needs_writable())) {
      if (requirements.needs_writable() && !table) detail::check_not_immutable(object);
      own(object, table, stream, in_order);
    } else if (DLX_UNLIKELY(table.raw()->dltensor_from_py_object_no_sync(object, &tensor_) != 0)) {
      hold(ask_after_refusal(object, PythonError(), stream, {}));
    } else {
      detail::check_header(tensor_);
    }
    if (!requirements.needs_writable()) flags_ |= kReadOnly;
    requirements.check(*this);
  }

  DLX_NOINLINE void own(PyObject* object, Table table, const Stream& stream, bool in_order) {
    hold(take_unchecked(object, table, stream, in_order));
  }

  void hold(Tensor tensor) {
    owned_ = std::move(tensor);
    static_cast<View&>(*this) = owned_.valid_view();
  }

  Tensor owned_;
};

}  // namespace python
DLX_END_NAMESPACE
