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

namespace detail {

// After the table's `refusal`: __dlpack__ if that is allowed, keeping both errors if it fails too.
DLX_COLD inline Tensor fall_back(PyObject* object, const PythonError& refusal, const Stream& stream,
                                 const Wishes& wishes) {
  if (!refusal.allows_fallback() || !has_protocol(object)) throw PythonError(refusal);
  try {
    return request(object, stream, wishes);
  } catch (...) {
    raise_in_python();
  }
  PythonError second;
  second.follow(refusal);
  throw std::move(second);
}

inline bool same_memory(const View& left, const View& right) {
  return same(left.device(), right.device()) &&
         (left.address() == right.address() || left.element_count() == 0);
}

// `exported` came from `table`, which orders nothing, and must be ready on `stream`.
DLX_NOINLINE inline Tensor synchronized(PyObject* object, Table table, Tensor exported,
                                        const Stream& stream, const Wishes& wishes) {
  const DLDevice device = exported.view().device();
  const auto on_that_stream = [&] {
    return table.raw()->current_work_stream != nullptr &&
           table.current_stream(device) == stream.handle(device);
  };
  if (!has_protocol(object)) {
    if (on_that_stream()) return exported;
    fail(ErrorKind::kBuffer, Py_TYPE(object)->tp_name, " has data on another stream of ",
         to_string(device),
         " and no __dlpack__ to wait with; use its stream, or Stream::no_sync()");
  }
  try {
    Tensor ordered = request(object, stream, wishes);
    // The capsule only orders: torch's dangles once its tensor is pointed at other memory.
    return same_memory(ordered.view(), exported.view()) ? std::move(exported) : std::move(ordered);
  } catch (const PythonError& refusal) {
    // The protocol refuses more than a table does, such as a tensor that requires grad.
    if (!refusal.matches(PyExc_BufferError) || !on_that_stream()) throw;
  }
  return exported;
}

// `in_order` says that `stream` is the table's own current stream, or that nobody asked for order.
DLX_INLINE Tensor acquire(PyObject* object, Table table, const Stream& stream, bool in_order,
                          const Wishes& wishes = {}) {
  if (!table.can_export()) {
    return PyCapsule_CheckExact(object) ? from_capsule(object) : request(object, stream, wishes);
  }
  Tensor tensor;
  try {
    tensor = table.export_no_sync(object);
  } catch (const PythonError& refusal) {
    return fall_back(object, refusal, stream, wishes);
  }
  if (in_order || is_host(tensor.view().device().device_type)) return tensor;
  return synchronized(object, table, std::move(tensor), stream, wishes);
}

}  // namespace detail

// A validated tensor to keep. Device data is ready on `stream`.
inline Tensor take(PyObject* object, const Requirements& requirements = {},
                   const Stream& stream = {}) {
  Tensor tensor = detail::acquire(object, Table::of(object), stream, !stream.synchronizes());
  requirements.check(tensor.valid_view());
  return tensor;
}

// A view of an argument for the length of a call, while nothing changes the object.
// It is read-only unless writable() is required: the fastest slot carries no flags.
// Device data is ready on the current stream of the object's table, else on the default stream.
class Borrow : public View {
 public:
  DLX_INLINE explicit Borrow(PyObject* object, const Requirements& requirements = {}) {
    const Table table = Table::of(object);
    fill(object, table, requirements, Stream::current(table), true);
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
      own(object, table, stream, in_order);
    } else if (DLX_UNLIKELY(table.raw()->dltensor_from_py_object_no_sync(object, &tensor_) != 0)) {
      hold(detail::fall_back(object, PythonError(), stream, {}));
    } else {
      detail::check_header(tensor_);
    }
    if (!requirements.needs_writable()) flags_ |= kReadOnly;
    requirements.check(*this);
  }

  DLX_NOINLINE void own(PyObject* object, Table table, const Stream& stream, bool in_order) {
    hold(detail::acquire(object, table, stream, in_order));
  }

  void hold(Tensor tensor) {
    owned_ = std::move(tensor);
    static_cast<View&>(*this) = owned_.valid_view();
  }

  Tensor owned_;
};

}  // namespace python
DLX_END_NAMESPACE
