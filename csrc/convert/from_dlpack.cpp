// from_dlpack, step 4 of 4: the tensor. The steps before it are in import_*.h.
#include "functions.h"

#include <atomic>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include <dlx/python/guard.h>

#include "../torch/copy.h"
#include "../torch/describe.h"
#include "../torch/import.h"
#include "../torch/round_trip.h"
#include "import_decide.h"
#include "import_fetch.h"
#include "import_options.h"

namespace torch_dlpack_ext::binding {
namespace {

namespace py = dlx::python;

DLX_COLD void warn_read_only_once() {
  static std::atomic<bool> warned{false};
  if (warned.exchange(true)) return;
  const char* message =
      "the array is read-only, and copy=False shares it for good: writing to the result is "
      "undefined. Leave copy out to have it copied at the first write. This warning is given once.";
  if (PyErr_WarnEx(PyExc_UserWarning, message, 1) != 0) throw py::PythonError();
}

// For a view whose negative strides are all unused, such as a flipped batch of one.
DLX_NOINLINE at::Tensor alias_forwards(const dlx::ValidView& view, Writes writes) {
  std::vector<int64_t> strides(view.strides().begin(), view.strides().end());
  for (int64_t& stride : strides) stride = stride < 0 ? 1 : stride;
  DLTensor forwards = view.raw();
  forwards.strides = strides.data();
  return alias(dlx::ValidView(forwards, view.flags()), writes);
}

// These frameworks' arrays are immutable, but arrive without the read-only flag.
bool is_immutable(PyObject* array) {
  for (const PyTypeObject* type = Py_TYPE(array); type != nullptr; type = type->tp_base) {
    const std::string_view name = type->tp_name;
    if (name.rfind("jaxlib.", 0) == 0 || name.rfind("tensorflow.", 0) == 0) return true;
  }
  return false;
}

Writes decide_writes(const ImportOptions& options) {
  if (options.copy == false) return Writes::kShared;
  return is_immutable(options.source) ? Writes::kCopied : Writes::kAsFlagged;
}

py::Ref build_shared(dlx::Tensor source, const dlx::ValidView& view, const ImportOptions& options) {
  options.requirements.check(view);
  const bool reversed = find_reversed_axis(view, /*unused_too=*/true) >= 0;
  const Writes writes = decide_writes(options);
  at::Tensor tensor = DLX_UNLIKELY(reversed) ? alias_forwards(view, writes) : alias(view, writes);
  const bool is_shared = !is_copy_on_write(*storage_of(*tensor.unsafeGetTensorImpl()));
  // A subclass may describe its memory in a way of its own, which does not come back as ours.
  if (is_tensor(options.source) && is_shared && find_own(view.raw()) == nullptr &&
      lies_in_storage(view, unwrap(options.source))) {
    share_version(tensor, unwrap(options.source));
  }
  py::Ref result = to_python(std::move(tensor));
  if (DLX_UNLIKELY(view.is_read_only()) && writes == Writes::kShared && is_shared) {
    warn_read_only_once();
  }
  adopt(result.get(), std::move(source));
  return result;
}

DLX_NOINLINE py::Ref build_copy(const dlx::ValidView& view, c10::Device target,
                                const ImportOptions& options) {
  check_memory(view);
  return to_python(copy_tensor(view, target, options.alignment, is_tensor(options.source)));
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
    const std::optional<c10::Device> target = decide_copy(view, options);
    return target ? build_copy(view, *target, options)
                  : build_shared(std::move(source), view, options);
  });
}

}  // namespace torch_dlpack_ext::binding
