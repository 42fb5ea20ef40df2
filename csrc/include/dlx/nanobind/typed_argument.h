// The Python object for one tensor parameter of a typed kernel.
#pragma once

#include "../python/object.h"

#include <string>
#include <utility>

#include "../core/device.h"
#include "../core/error.h"
#include "../core/tensor.h"
#include "../core/view.h"
#include "../python/call.h"
#include "../python/consumer.h"
#include "../python/lookup.h"

DLX_BEGIN_NAMESPACE
namespace python::detail {

class Argument : public View {
 public:
  Argument() noexcept {}  // NOLINT(modernize-use-equals-default): must not zero the description

  // A view that holds nothing. False where the object needs hold().
  template <bool kMutated>
  DLX_INLINE bool borrow(const Call& call, PyObject* object, const char* name) {
    try {
      const FoundTable& found = TableCache::find(Py_TYPE(object));
      const BorrowSlot slot = kMutated ? found.borrow_to_write : found.borrow_to_read;
      if (DLX_UNLIKELY(slot == nullptr || found.api != call.table_.raw())) return false;
      if constexpr (kMutated) note_write_ = found.note_write;
      if (DLX_UNLIKELY(slot(object, &tensor_) != 0)) {
        rethrow_final_refusal();
        return false;
      }
      check_header(tensor_);
      return true;
    } catch (...) {
      rethrow_in_context(std::string(name) + ": ");
    }
  }

  // A view whose memory, shape and strides outlast whatever other threads do to the object.
  DLX_NOINLINE void hold(const Call& call, PyObject* object, const char* name, bool mutated) {
    try {
      const FoundTable found = TableCache::find(Py_TYPE(object));
      const bool in_order = found.api == call.table_.raw();
      owned_ = mutated || found.export_read_only == nullptr
                   ? take_held(object, found, call.stream_, in_order)
                   : take_shared(object, found, call.stream_, in_order);
      static_cast<View&>(*this) = owned_.valid_view();
      note_write_ = found.note_write;
      if (mutated) check_writable(object);
    } catch (...) {
      rethrow_in_context(std::string(name) + ": ");
    }
  }

  // For a mutated argument, once the call has been accepted.
  DLX_INLINE void note_write(PyObject* object) const { detail::note_write(note_write_, object); }

  // Inside a catch block: throws the exception again, with `context` before its message.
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
  // Takes the pending exception, and throws it unless another route may be tried.
  DLX_COLD static void rethrow_final_refusal() {
    PythonError refusal;
    if (!refusal.allows_fallback()) throw std::move(refusal);
  }

  // As take_held(), but copy-on-write memory stays shared.
  static Tensor take_shared(PyObject* object, const FoundTable& found, const Stream& stream,
                            bool in_order) {
    DLManagedTensorVersioned* managed = nullptr;
    if (found.export_read_only(object, &managed) != 0) {
      return ask_after_refusal(object, PythonError(), stream, {});
    }
    Tensor tensor = Tensor::adopt(managed);
    if (in_order || is_host(tensor.view().device().device_type)) return tensor;
    return synchronized(object, Table(found.api), std::move(tensor), stream, {});
  }

  void check_writable(PyObject* object) const {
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
  WriteSlot note_write_;
};

}  // namespace python::detail
DLX_END_NAMESPACE
