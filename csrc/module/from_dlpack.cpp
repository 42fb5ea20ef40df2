// from_dlpack, step 4 of 4: the tensor. The steps before it are in import_*.h.
#include "functions.h"

#include <atomic>
#include <optional>
#include <utility>
#include <vector>

#include <dlx/python/guard.h>

#include "../torch/copy.h"
#include "../torch/describe.h"
#include "../torch/import.h"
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
      "the array is read-only, but torch tensors are not: writing to the result is undefined. "
      "Pass copy=True for a writable tensor. This warning is given once.";
  if (PyErr_WarnEx(PyExc_UserWarning, message, 1) != 0) throw py::PythonError();
}

// For a view whose negative strides are all unused, such as a flipped batch of one.
DLX_NOINLINE at::Tensor alias_forwards(const dlx::ValidView& view) {
  std::vector<int64_t> strides(view.strides().begin(), view.strides().end());
  for (int64_t& stride : strides) stride = stride < 0 ? 1 : stride;
  DLTensor forwards = view.raw();
  forwards.strides = strides.data();
  return alias(dlx::ValidView(forwards, view.flags()));
}

py::Ref build_shared(dlx::Tensor source, const dlx::ValidView& view, const ImportOptions& options) {
  options.requirements.check(view);
  const bool reversed = find_reversed_axis(view, /*unused_too=*/true) >= 0;
  py::Ref result = to_python(DLX_UNLIKELY(reversed) ? alias_forwards(view) : alias(view));
  if (DLX_UNLIKELY(view.is_read_only())) warn_read_only_once();
  adopt(result.get(), std::move(source));
  return result;
}

DLX_NOINLINE py::Ref build_copy(const dlx::ValidView& view, c10::Device target,
                                const ImportOptions& options) {
  check_not_moved(view);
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
