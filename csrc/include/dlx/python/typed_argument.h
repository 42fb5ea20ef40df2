// The Python object for one tensor parameter of a typed kernel.
#pragma once

#include "object.h"

#include <string>
#include <utility>

#include "../device.h"
#include "../error.h"
#include "../tensor.h"
#include "../view.h"
#include "call.h"
#include "consumer.h"
#include "lookup.h"

DLX_BEGIN_NAMESPACE
namespace python::detail {

class Argument : public View {
 public:
  Argument() noexcept {}  // NOLINT(modernize-use-equals-default): must not zero the description

  template <bool kMutated>
  DLX_INLINE void fetch(const Call& call, PyObject* object, const char* name) {
    try {
      const FoundTable found = TableCache::find(Py_TYPE(object));
      // The standard slot has no flags, so it serves for writing only where the table vouches for
      // it.
      BorrowSlot borrow = found.borrow_read_only;
      if (found.api != nullptr && kMutated == (borrow != nullptr)) {
        borrow = found.api->dltensor_from_py_object_no_sync;
      }
      if (DLX_UNLIKELY(borrow == nullptr || found.api != call.table_.raw())) {
        const bool in_order = found.api == call.table_.raw();
        hold(object, take_unchecked(object, Table(found.api), call.stream_, in_order), kMutated);
      } else if (DLX_UNLIKELY(borrow(object, &tensor_) != 0)) {
        hold(object, ask_after_refusal(object, PythonError(), call.stream_, {}), kMutated);
      } else {
        check_header(tensor_);
      }
    } catch (...) {
      rethrow_in_context(std::string(name) + ": ");
    }
  }

  // Where outputs go. Pinned memory counts as the CPU's, and managed memory as its GPU's.
  DLX_INLINE DLDevice place() const noexcept {
    if (is_host(device().device_type)) return kCpu;
    return device().device_type == kDLCUDAManaged ? DLDevice{kDLCUDA, device().device_id}
                                                  : device();
  }

  // Inside a catch block.
  [[noreturn]] DLX_COLD static void rethrow_in_context(const std::string& context) {
    try {
      throw;
    } catch (const Error& error) {
      throw Error(error.kind(), context + error.what());
    } catch (const PythonError& error) {
      if (error.matches(PyExc_BufferError)) error.prefix_message(context);
      throw;
    }
  }

 private:
  DLX_NOINLINE void hold(PyObject* object, Tensor tensor, bool mutated) {
    owned_ = std::move(tensor);
    static_cast<View&>(*this) = owned_.valid_view();
    if (!mutated) return;
    check_not_immutable(object);
    // Torch has no read-only tensors, and NumPy gives a read-only array no legacy capsule.
    if (owned_.format() == Format::kLegacy && !derives_from(object, "torch._C.") &&
        !derives_from(object, "numpy.")) {
      fail(ErrorKind::kBuffer, "the kernel writes to it, but the legacy capsule of ",
           type_name(object), " cannot say whether that is allowed; upgrade its framework");
    }
    if ((flags() & (kReadOnly | kCopied)) != 0) {
      fail(ErrorKind::kBuffer, "the kernel writes to it, but it is ",
           is_read_only() ? "read-only" : "exported as a copy", "; pass a writable array");
    }
  }

  Tensor owned_;
};

}  // namespace python::detail
DLX_END_NAMESPACE
