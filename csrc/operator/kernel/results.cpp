#include "results.h"

#include <c10/util/SmallVector.h>
#include <dlx/libtorch/torch_rules.h>

#include <algorithm>
#include <cstdint>

namespace torch_dlpack_ext::op {
namespace {

struct Span : dlx::Addresses {
  bool is_result;
};

// A round trip through DLPack can put a second storage on the same memory, so addresses are
// compared. A storage is also known by its own address, for a result that has no memory to itself.
DLX_INLINE void add_spans(c10::StorageImpl& storage, Aliases rule, bool is_result,
                          c10::SmallVectorImpl<Span>& spans) {
  const c10::DataPtr& memory = memory_of(storage);
  const bool has_address = rule == Aliases::kNoCommonMemory && memory.get() != nullptr &&
                           (memory.device().is_cpu() || memory.device().is_cuda()) &&
                           storage.nbytes() != 0;
  const bool is_shared = has_address && is_copy_on_write(storage);
  if (!has_address || is_shared) {
    const auto identity = reinterpret_cast<uintptr_t>(&storage);
    spans.push_back({{identity, identity + 1}, is_result});
  }
  if (has_address && !(is_shared && is_result))
    spans.push_back({dlx::libtorch::addresses_of(storage), is_result});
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
        if (storage != nullptr) add_spans(*storage, rule, is_result, spans);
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
