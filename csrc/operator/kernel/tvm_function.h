// A tvm-ffi function as an operator's kernel.
#pragma once

#include "../dispatcher_internals.h"

#include <bitset>
#include <cstddef>

#include "../../table/tvm_ffi/ffi_call.h"
#include "../reader.h"
#include "../signature.h"

namespace torch_dlpack_ext::op {

class TvmFunction {
 public:
  // From a TvmFunctionSpec.
  explicit TvmFunction(const Reader& description)
      : object_(description.object("function")),
        convert_(description.object("convert")),
        is_native_(description.flag("is_native")),
        has_several_results_(description.flag("has_several_results")) {
    description.for_each("written", [&](const Reader& at) { written_.set(at.as_number()); });
  }

  // The values are normalised. Empty, with nothing called, where one of them needs tvm.py.
  DLX_INLINE dlx::python::Ref call(PyObject* const* values, size_t count) const {
    return is_native_ ? call_natively(values, count) : call_object(values, count);
  }

 private:
  DLX_NOINLINE dlx::python::Ref call_natively(PyObject* const* values, size_t count) const {
    FfiCall call;
    const auto access = [this](size_t at) { return written_[at] ? Access::kWrite : Access::kRead; };
    if (DLX_UNLIKELY(!call.pack(values, count, access))) return {};
    const FfiWrapper& function = FfiWrapper::of(object_);
    const FfiOutcome outcome =
        call.run(reinterpret_cast<ffi::Function*>(function.handle), function.releases_gil != 0);
    dlx::python::Ref result = to_torch_value(outcome, convert_);
    if (!has_several_results_ || !PyList_CheckExact(result.get())) return result;
    return dlx::python::checked(PyList_AsTuple(result.get()));
  }

  // For a release that we do not know, and for a class with a call of its own.
  DLX_NOINLINE dlx::python::Ref call_object(PyObject* const* values, size_t count) const {
    bool needs_python = false;
    for (size_t at = 0; at < count; ++at) {
      // Tvm-ffi's own call would give such an input a copy of its memory.
      for_each_tensor(values[at], [&](const at::Tensor& tensor) {
        needs_python |= is_lazily_shared(tensor) && !written_[at];
      });
    }
    if (DLX_UNLIKELY(needs_python)) return {};
    auto result = dlx::python::checked(PyObject_Vectorcall(object_, values, count, nullptr));
    if (result.get() == Py_None || is_tensor(result.get())) return result;
    return dlx::python::checked(PyObject_CallOneArg(convert_, result.get()));
  }

  PyObject* object_;
  PyObject* convert_;  // makes torch's values of those that tvm-ffi returns
  bool is_native_;
  bool has_several_results_;
  std::bitset<kMostArguments> written_;
};

}  // namespace torch_dlpack_ext::op
