#include "kernel.h"

#include <algorithm>

#include "../temporaries.h"
#include "results.h"

namespace torch_dlpack_ext::op {

Kernel::Kernel(const Reader& description)
    : Callee(description),
      aliases(static_cast<Aliases>(description.number("aliases"))),
      check_result(description.object("check_result")),
      refuse_alias(description.object("refuse_alias")),
      translate_memory_error_(description.optional("translate_memory_error")) {
  const Reader convention = description.on(description.object("convention"));
  convention.for_each("sources", [&](const Reader& at) { sources_.push_back(at.as_number()); });
  convention.for_each("omitted",
                      [&](const Reader& at) { omitted_ |= uint64_t{1} << at.as_number(); });
  positional_ = convention.number("positional");
  keywords_ = convention.tuple("keywords");
  if (sources_.size() > kMostArguments) {
    dlx::fail(dlx::ErrorKind::kValue, "a kernel takes at most ", kMostArguments, " arguments");
  }
  description.for_each("outputs", [&](const Reader& output) { outputs_.emplace_back(output); });
  if (PyObject* found = description.optional("shapes")) shapes_.emplace(description.on(found));
  if (shapes_ && description.tuple("key") != nullptr) variants_.emplace(description, *shapes_);
}

DLX_NOINLINE py::Ref Kernel::invoke_without_defaults(PyObject* const* arguments,
                                                     uint64_t defaulted) const {
  const auto is_left_out = [&](size_t at) {
    return sources_[at] >= 0 && ((defaulted & omitted_) >> sources_[at] & 1) != 0;
  };
  size_t positional = positional_;
  while (positional > 0 && is_left_out(positional - 1)) --positional;
  PyObject* passed[kMostArguments];
  PyObject* names[kMostArguments];
  Py_ssize_t named = 0;
  for (size_t at = positional_; at < sources_.size(); ++at) {
    if (is_left_out(at)) continue;
    // NOLINTNEXTLINE(*.uninitialized.Assign): the caller fills one argument for each source
    passed[positional + named] = arguments[at];
    names[named++] = PyTuple_GET_ITEM(keywords_, at - positional_);
  }
  if (named == 0) return py::checked(PyObject_Vectorcall(function, arguments, positional, nullptr));
  std::copy_n(arguments, positional, passed);
  const py::Ref keywords = tuple_of(names, named);
  return py::checked(PyObject_Vectorcall(function, passed, positional, keywords.get()));
}

DLX_COLD void Kernel::translate_memory_error(const py::PythonError& error) const {
  if (translate_memory_error_ == nullptr || !error.matches(PyExc_MemoryError)) return;
  py::checked(PyObject_CallOneArg(translate_memory_error_, error.value()));
}

DLX_INLINE py::Ref Kernel::invoke(const Callee& callee, PyObject* const* arguments,
                                  uint64_t defaulted) const {
  try {
    if (callee.tvm) {
      if (py::Ref result = callee.tvm->call(arguments, sources_.size())) return result;
    }
    // A kernel with variants never takes this branch, since its `omitted_` is empty.
    if (DLX_UNLIKELY((defaulted & omitted_) != 0)) {
      return invoke_without_defaults(arguments, defaulted);
    }
    return py::checked(PyObject_Vectorcall(callee.function, arguments, positional_, keywords_));
  } catch (const py::PythonError& error) {
    translate_memory_error(error);
    throw;
  }
}

DLX_NOINLINE py::Ref Kernel::call_with_outputs(const Callee& callee, const int64_t* shapes,
                                               const Signature& signature, PyObject* const* values,
                                               uint64_t defaulted) const {
  PyObject* arguments[kMostArguments];
  for (size_t at = 0; at < sources_.size(); ++at) {
    if (sources_[at] >= 0) arguments[at] = values[sources_[at]];
  }
  Temporaries<kMostArguments> made;
  const c10::StorageImpl* storages[kMostArguments];
  const auto storage_now = [&](size_t at) {
    // NOLINTNEXTLINE(*.CallAndMessage): `made` has one tensor for each output
    return storage_of(*unwrap(made.data()[at]).unsafeGetTensorImpl());
  };
  // The place of the caller's buffer among `values`. NULL where it has given none.
  const auto buffer_for = [&](size_t at) {
    const size_t place = signature.first_buffer + at;
    return place < signature.parameters.size() && values[place] != Py_None ? values + place
                                                                           : nullptr;
  };
  const size_t count = outputs_.size();
  for (size_t at = 0; at < count; ++at) {
    arguments[outputs_[at].position] =
        made.keep(outputs_[at].obtain(signature, values, shapes, buffer_for(at)));
    storages[at] = storage_now(at);
  }
  const py::Ref returned = invoke(callee, arguments, defaulted);
  py::Ref result = count == 1
                       ? py::Ref::share(made.data()[0])  // NOLINT(*.CallAndMessage): as above
                       : tuple_of(made.data(), count);
  if (DLX_UNLIKELY(returned.get() != Py_None)) {
    py::checked(PyObject_CallFunctionObjArgs(check_result, returned.get(), result.get(), nullptr));
  }
  // The kernel may have pointed an output at other memory, such as an input's.
  for (size_t at = 0; at < count; ++at) {
    if (DLX_UNLIKELY(storage_now(at) != storages[at]) && buffer_for(at) == nullptr &&
        has_alias({made.data(), count}, {values, signature.first_buffer}, aliases)) {
      py::checked(PyObject_CallNoArgs(refuse_alias));
    }
  }
  return DLX_UNLIKELY(signature.results.empty()) ? py::Ref::share(Py_None) : result;
}

DLX_INLINE py::Ref Kernel::call_callee(const Callee& callee, const int64_t* shapes,
                                       const Signature& signature, PyObject* const* values,
                                       uint64_t defaulted) const {
  if (!outputs_.empty()) return call_with_outputs(callee, shapes, signature, values, defaulted);
  py::Ref result = invoke(callee, values, defaulted);
  if (result.get() == Py_None && signature.results.empty()) return result;
  return finish_result(*this, signature, result, values);
}

DLX_NOINLINE py::Ref Kernel::call_with_shapes(const Shapes& shapes, const Signature& signature,
                                              PyObject* const* values, uint64_t defaulted) const {
  // The outputs' shapes are copied out, since Python code may run and resize an input.
  PackedShapes of_outputs;
  const Callee* variant = nullptr;
  {
    dlx::NamedSizes sizes;
    shapes.match(values, sizes, of_outputs);
    if (variants_) variant = variants_->find(values, sizes);
  }
  return call_callee(variant != nullptr ? *variant : *this, of_outputs.data(), signature, values,
                     defaulted);
}

DLX_INLINE py::Ref Kernel::call(const Signature& signature, PyObject* const* values,
                                uint64_t defaulted) const {
  if (shapes_) return call_with_shapes(*shapes_, signature, values, defaulted);
  return call_callee(*this, nullptr, signature, values, defaulted);
}

}  // namespace torch_dlpack_ext::op
