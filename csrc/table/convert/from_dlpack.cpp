// from_dlpack, step 4 of 4: the tensor. The steps before it are in import_*.h.
#include "conversions.h"

#include <c10/core/InferenceMode.h>

#include <atomic>
#include <cstring>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include <dlx/python/guard.h>

#include "../torch/describe.h"
#include "../torch/import.h"
#include "../torch/own/read_only.h"
#include "copy.h"
#include "import_decide.h"
#include "import_fetch.h"
#include "import_options.h"

namespace torch_dlpack_ext::binding {
namespace {

DLX_COLD void warn_read_only_once() {
  static std::atomic<bool> warned{false};
  if (warned.exchange(true)) return;
  const char* message =
      "the array is read-only, and copy=False shares it for good: writing to the result is "
      "undefined. Leave copy out to get a tensor that is safe to write to. This warning is given "
      "once.";
  if (PyErr_WarnEx(PyExc_UserWarning, message, 1) != 0) throw py::PythonError();
}

// These frameworks' arrays are immutable, but arrive without the read-only flag.
bool is_immutable(PyObject* array) {
  for (const PyTypeObject* type = Py_TYPE(array); type != nullptr; type = type->tp_base) {
    const char* name = type->tp_name;
    const auto starts_with = [name](std::string_view start) {
      return name[0] == start[0] && std::strncmp(name, start.data(), start.size()) == 0;
    };
    if (starts_with("jaxlib.") || starts_with("tensorflow.")) return true;
  }
  return false;
}

// As with detach(), a write to the result counts as one to the source.
at::Tensor alias_of_tensor(const dlx::ValidView& view, const at::Tensor& source) {
  // An inference tensor has no version counter.
  if (source.is_inference()) return alias(view, /*is_read_only=*/false);
  std::optional<c10::InferenceMode> normal_mode;
  if (c10::InferenceMode::is_enabled()) normal_mode.emplace(false);
  at::Tensor result = alias(view, /*is_read_only=*/false);
  result.unsafeGetTensorImpl()->set_version_counter(
      source.unsafeGetTensorImpl()->version_counter());
  return result;
}

py::Ref build_shared(dlx::Tensor source, const dlx::ValidView& view, const ImportOptions& options) {
  options.requirements.check(view);
  const bool is_protected =
      options.copy != false && (view.is_read_only() || is_immutable(options.source));
  if (DLX_UNLIKELY(is_protected) && !can_copy_on_write(view.device())) {
    return to_python(copy_with_strides(view, options.alignment, is_tensor(options.source)));
  }
  const bool is_of_tensor =
      !is_protected && is_tensor(options.source) && lies_in_storage(view, unwrap(options.source));
  py::Ref result = to_python(is_of_tensor ? alias_of_tensor(view, unwrap(options.source))
                                          : alias(view, is_protected));
  if (DLX_UNLIKELY(view.is_read_only()) && !is_protected) warn_read_only_once();
  adopt(result.get(), std::move(source));
  return result;
}

// For a view whose negative strides are all unused, such as a flipped batch of one.
DLX_NOINLINE py::Ref build_forwards(dlx::Tensor source, const dlx::ValidView& view,
                                    const ImportOptions& options) {
  std::vector<int64_t> strides(view.strides().begin(), view.strides().end());
  for (int64_t& stride : strides) stride = stride < 0 ? 1 : stride;
  DLTensor forwards = view.raw();
  forwards.strides = strides.data();
  return build_shared(std::move(source), dlx::ValidView(forwards, view.flags()), options);
}

}  // namespace

PyObject* from_dlpack(PyObject* /*self*/, PyObject* const* args, Py_ssize_t count,
                      PyObject* keywords) {
  return py::guard([&] {
    ImportOptions options;
    if (count == 1 && keywords == nullptr) {
      options.source = args[0];
    } else {
      options = read_options(args, count, keywords);
    }
    dlx::Tensor source = fetch(options);
    const dlx::ValidView view = source.valid_view();
    if (const std::optional<c10::Device> target = decide_copy(view, options)) {
      return to_python(copy_tensor(view, *target, options.alignment, is_tensor(options.source)));
    }
    const bool is_reversed = find_reversed_axis(view, /*unused_too=*/true) >= 0;
    return DLX_UNLIKELY(is_reversed) ? build_forwards(std::move(source), view, options)
                                     : build_shared(std::move(source), view, options);
  });
}

}  // namespace torch_dlpack_ext::binding
