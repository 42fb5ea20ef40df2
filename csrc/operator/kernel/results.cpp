#include "results.h"

#include <c10/util/SmallVector.h>

#include <algorithm>
#include <cstdint>

namespace torch_dlpack_ext::op {
namespace {

namespace py = dlx::python;

struct Span {
  uintptr_t begin;
  uintptr_t end;
  bool is_result;
};

// A round trip through DLPack can put a second storage on the same memory, so addresses are
// compared. A storage that has no memory to itself is known by its own address.
DLX_INLINE Span span_of(c10::StorageImpl& storage, Aliases rule, bool is_result) {
  const c10::DataPtr& memory = storage._mutable_data_ptr_no_checks();
  if (rule == Aliases::kNoCommonStorage || memory.get() == nullptr ||
      !(memory.device().is_cpu() || memory.device().is_cuda()) || storage.nbytes() == 0 ||
      is_copy_on_write(storage)) {
    const auto identity = reinterpret_cast<uintptr_t>(&storage);
    return {identity, identity + 1, is_result};
  }
  const auto begin = reinterpret_cast<uintptr_t>(memory.get());
  return {begin, begin + storage.nbytes(), is_result};
}

// `value` is `result`, or an item of it.
py::Ref convert_result(const Kernel& kernel, const ValueType& type, PyObject* value,
                       PyObject* result) {
  if (py::Ref normal = normalize(type, value, [](PyObject* /*tensor*/) { return true; })) {
    return normal;
  }
  py::checked(PyObject_CallOneArg(kernel.check_result, result));
  return unbox(box(value, type.whole));
}

}  // namespace

bool has_alias(c10::ArrayRef<PyObject*> results, c10::ArrayRef<PyObject*> arguments, Aliases rule) {
  c10::SmallVector<Span, 16> spans;
  const auto add = [&](c10::ArrayRef<PyObject*> values, bool is_result) {
    for (PyObject* value : values) {
      for_each_tensor(value, [&](const at::Tensor& tensor) {
        c10::StorageImpl* storage = storage_of(*tensor.unsafeGetTensorImpl());
        if (storage != nullptr) spans.push_back(span_of(*storage, rule, is_result));
      });
    }
  };
  add(results, true);
  if (spans.empty()) return false;
  add(arguments, false);
  std::sort(spans.begin(), spans.end(), [](Span a, Span b) { return a.begin < b.begin; });
  uintptr_t end_of_any = 0;
  uintptr_t end_of_results = 0;
  for (const Span& span : spans) {
    if (span.begin < (span.is_result ? end_of_any : end_of_results)) return true;
    end_of_any = std::max(end_of_any, span.end);
    if (span.is_result) end_of_results = std::max(end_of_results, span.end);
  }
  return false;
}

py::Ref finish_result(const Kernel& kernel, const Signature& signature, const py::Ref& result,
                      PyObject* const* values) {
  const auto& types = signature.results;
  const auto count = static_cast<Py_ssize_t>(types.size());
  py::Ref normal;
  if (count == 1) {
    normal = convert_result(kernel, types[0], result.get(), result.get());
  } else {
    const auto has_count = [count](PyObject* value) {
      return count > 1 && PyTuple_CheckExact(value) && PyTuple_GET_SIZE(value) == count;
    };
    const py::Ref items = has_count(result.get())
                              ? result
                              : py::checked(PyObject_CallOneArg(kernel.check_result, result.get()));
    if (!has_count(items.get())) dlx::fail(dlx::ErrorKind::kRuntime, "the result is unchecked");
    normal = py::checked(PyTuple_New(count));
    for (Py_ssize_t at = 0; at < count; ++at) {
      PyTuple_SET_ITEM(
          normal.get(), at,
          convert_result(kernel, types[at], PyTuple_GET_ITEM(items.get(), at), items.get())
              .release());
    }
  }
  PyObject* const single = normal.get();
  const c10::ArrayRef<PyObject*> results(count == 1 ? &single : &PyTuple_GET_ITEM(single, 0),
                                         count);
  // Guard "aliased result"
  if (kernel.aliases != Aliases::kAllowed &&
      has_alias(results, {values, signature.parameters.size()}, kernel.aliases)) {
    py::checked(PyObject_CallNoArgs(kernel.refuse_alias));
  }
  return normal;
}

}  // namespace torch_dlpack_ext::op
