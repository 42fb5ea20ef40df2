// JITFunction.run for a launch whose kernel Triton has chosen before.
//
// We keep Triton's own key under ours, in the function's own cache of keys. So what we remember
// dies with that cache, and the kernel is looked up where Triton would look.
#pragma once

#include "python_calls.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <utility>

#include "../table/torch/current_stream.h"
#include "key.h"

namespace torch_dlpack_ext::triton {

// Triton reads a tensor through its Python methods, which a mode would see.
inline bool is_watched() {
  return at::impl::torch_function_mode_enabled() || op::is_frame_evaluation_hooked();
}

class Launch {
 public:
  // As `function.run(*args, **keywords)`, or with a grid as `function[grid](*args, **keywords)`.
  Launch(PyObject* function, c10::ArrayRef<PyObject*> args, PyObject* keywords, PyObject* grid)
      : function_(function), args_(args), keywords_(keywords), grid_(grid) {}

  // Says why the launch is Triton's, or returns NULL. Nothing has run in either case.
  const char* prepare() {
    // Guard "own class"
    if (!op::has_type(function_, known.function)) return "the kernel has a class of its own";
    // The key would find the usual obstacle too, but later.
    for (size_t at = 0; at < args_.size() + items(keywords_).size(); ++at) {
      PyObject* value = args_.data()[at];
      if (PyLong_CheckExact(value)) continue;
      if (is_plain_tensor(value) ? !unwrap(value).is_cuda() : is_tensor(value)) return kUnknown;
    }
    // Guard "mode"
    if (is_watched()) return "a torch function mode or Dynamo is watching";
    device_ = static_cast<uint8_t>(c10::impl::getDeviceGuardImpl(c10::kCUDA)->getDevice().index());
    if (const char* obstacle = find_plan()) return obstacle;
    // Guard "hook before the run"
    if (is_true(field(function_, NAME("pre_run_hooks")))) return "the kernel has a hook";
    for (PyObject* name : {NAME("launch_enter_hook"), NAME("launch_exit_hook")}) {
      // Guard "launch hook"
      if (has_calls(attribute(plan(kKnobs), name))) return "Triton has a hook for launches";
    }
    if (const char* obstacle = make_key()) return obstacle;
    for (PyObject* each : items(plan(kExpected))) {
      PyObject* owner = items(each)[0];
      const py::Ref found = PyType_Check(owner)
                                ? py::Ref::share(_PyType_Lookup(
                                      reinterpret_cast<PyTypeObject*>(owner), items(each)[1]))
                                : attribute(owner, items(each)[1]);
      // Guard "changed Triton"
      if (found.get() != items(each)[2]) {
        return "Triton instruments its kernels, has another driver, or has a replaced function";
      }
    }
    // Guard "changed global"
    if (has_changed_global()) return "a global that the kernel uses has changed";
    return nullptr;
  }

  // Empty, with nothing run, where Triton has yet to choose.
  py::Ref run() {
    const py::Ref memory = py::Ref::share(find(cache(kKeys), key_.get()));
    if (!memory) return {};
    const auto recall = [&](Memory part) { return PyTuple_GET_ITEM(memory.get(), part); };
    py::Ref kernel = py::Ref::share(find(cache(kKernels), recall(kTheirKey)));
    if (!kernel) return {};
    // Guard "replaced kernel"
    if (field(kernel.get(), NAME("_run")).get() != recall(kLauncher)) return {};
    // Guard "changed metadata"
    if (field(kernel.get(), NAME("packed_metadata")).get() != recall(kMetadata)) return {};
    // Guard "unloaded kernel"
    if (field(kernel.get(), NAME("module")).get() == Py_None) return {};
    py::Ref stream = py::checked(PyLong_FromVoidPtr(current_stream({kDLCUDA, device_})));
    py::Ref grid = py::Ref::share(grid_);
    const py::Ref bound = PyCallable_Check(grid_) != 0 ? ask_for_grid(grid) : py::Ref();
    pass_grid(grid.get());
    pass(std::move(stream));
    pass(field(kernel.get(), NAME("function")));
    passed_.append(items(recall(kFixed)).begin(), items(recall(kFixed)).end());
    const bool is_bare = recall(kIsBare) == Py_True;
    pass_values(is_bare);
    call(is_bare ? field(recall(kLauncher), NAME("launch")).get() : recall(kLauncher), passed_);
    return kernel;
  }

  // `kernel` is what Triton's own run has returned for this launch.
  void remember(PyObject* kernel) const {
    const py::Ref memory = call(known.describe_kernel, {cache(kKernels), kernel});
    if (memory.get() != Py_None && PyDict_SetItem(cache(kKeys), key_.get(), memory.get()) != 0) {
      throw py::PythonError();
    }
  }

 private:
  static constexpr const char* kUnknown =
      "an argument is no plain tensor on the current GPU, and no value that we know";
  // The first two items of a function's entry in `device_caches`.
  enum Cache : uint8_t { kKernels, kKeys };
  // As Memory and Plan in _triton/plan.py.
  enum Memory : uint8_t { kTheirKey, kLauncher, kMetadata, kIsBare, kFixed };
  enum Plan : uint8_t {
    kNames,
    kPositions,
    kSees,
    kDefaults,
    kKnobs,
    kExpected,
    kKeyed,
    kNests,
    kMissing
  };

  PyObject* cache(Cache which) const { return PyTuple_GET_ITEM(caches_.get(), which); }
  PyObject* plan(Plan part) const { return PyTuple_GET_ITEM(plan_.get(), part); }
  uint8_t sees(size_t at) const { return PyBytes_AS_STRING(plan(kSees))[at]; }

  static bool has_calls(const py::Ref& hook) {
    if (!op::has_type(hook.get(), known.hook_chain)) return hook.get() != Py_None;
    return is_true(field(hook.get(), NAME("calls")));
  }

  const char* find_plan() {
    const py::Ref number = py::checked(PyLong_FromLong(device_));
    const py::Ref by_device = field(function_, NAME("device_caches"));
    caches_ = py::Ref::share(find(by_device.get(), number.get()));
    if (!caches_) return "it is the kernel's first launch on this device";
    // Guard "cache of another class"
    if (!PyTuple_CheckExact(caches_.get()) || PyTuple_GET_SIZE(caches_.get()) <= kKeys ||
        !PyDict_CheckExact(cache(kKernels)) || !PyDict_CheckExact(cache(kKeys))) {
      return "the kernel's caches are not Triton's own";
    }
    plan_ = py::Ref::share(find(cache(kKeys), known.make_plan));
    if (!plan_) plan_ = call(known.make_plan, {caches_.get()});
    return PyTuple_Check(plan_.get()) ? nullptr : PyUnicode_AsUTF8(plan_.get());
  }

  // Two constexprs compare as their values do, but through Python.
  bool has_changed_global() const {
    const auto plain = [](PyObject* value) {
      const bool is_wrapped = op::has_type(value, known.constant);
      return is_wrapped ? field(value, NAME("value")) : py::Ref::share(value);
    };
    const py::Ref used = field(function_, NAME("used_global_vals"));
    PyObject* name = nullptr;
    PyObject* entry = nullptr;
    for (Py_ssize_t at = 0; PyDict_Next(used.get(), &at, &name, &entry) != 0;) {
      PyObject* now = find(items(entry)[1], items(name)[0]);
      if (now == nullptr) return true;
      const py::Ref left = plain(now);
      const py::Ref right = plain(items(entry)[0]);
      const auto differ = [&] { return PyObject_RichCompare(left.get(), right.get(), Py_NE); };
      if (calling(differ).get() != Py_False) return true;
    }
    return false;
  }

  const char* make_key() {
    const char* const misfit = "the arguments do not fit the kernel";
    const auto defaults = items(plan(kDefaults));
    if (args_.size() > defaults.size()) return misfit;
    values_.assign(args_.begin(), args_.end());
    values_.resize(defaults.size(), nullptr);
    Key key(device_);
    PyObject* const* given = args_.end();
    PyObject* warmup = grid_ != nullptr ? Py_False : nullptr;
    size_t next = args_.size();  // keywords mostly come in the order of the parameters
    for (PyObject* name : items(keywords_)) {
      PyObject* value = *given++;
      PyObject** slot = nullptr;
      if (next < values_.size() && name == items(plan(kNames))[next]) {
        slot = &values_[next++];
      } else if (PyObject* position = find(plan(kPositions), name)) {
        next = PyLong_AsSize_t(position);
        slot = &values_[next++];
      } else if (is_same_name(name, NAME("grid")) || is_same_name(name, NAME("warmup"))) {
        slot = is_same_name(name, NAME("grid")) ? &grid_ : &warmup;
      } else {
        // Guard "name of an option"
        if (!key.add(name)) return kUnknown;
        // Guard "value of an option"
        if (!key.add(value)) return kUnknown;
        continue;
      }
      // Guard "argument given twice"
      if (*slot != nullptr) return misfit;
      *slot = value;
    }
    // Guard "warm-up"
    if (warmup != Py_False) return "it is a warm-up";
    if (grid_ == nullptr || grid_ == Py_None) return misfit;
    for (size_t at = 0; at < values_.size(); ++at) {
      if (values_[at] == nullptr) values_[at] = defaults[at];
      if (values_[at] == plan(kMissing)) return misfit;
      if (!key.add(values_[at], sees(at))) return kUnknown;
    }
    // Guard "debug switch of the kernel"
    if (!key.add(field(function_, NAME("debug")).get())) return kUnknown;
    for (PyObject* each : items(plan(kKeyed))) {
      // Guard "switch of Triton"
      if (!key.add(attribute(items(each)[0], items(each)[1]).get())) return kUnknown;
    }
    key_ = key.finish();
    return nullptr;
  }

  // Triton launches with what the function leaves in its dict. Returns the owner of those values.
  py::Ref ask_for_grid(py::Ref& grid) {
    const py::Ref bound = py::checked(PyDict_Copy(plan(kPositions)));
    for (size_t at = 0; at < values_.size(); ++at) {
      PyObject* name = PyTuple_GET_ITEM(plan(kNames), at);
      if (PyDict_SetItem(bound.get(), name, values_[at]) != 0) throw py::PythonError();
    }
    grid = call(grid_, {bound.get()});
    py::Ref left = py::checked(PyDict_Values(bound.get()));
    PyObject** first = PySequence_Fast_ITEMS(left.get());
    const c10::ArrayRef<PyObject*> now(first, PyList_GET_SIZE(left.get()));
    // Guard "grid function that changes an argument"
    if (!now.equals(values_)) {
      values_.assign(now.begin(), now.end());
      fits_plan_ = false;
    }
    return left;
  }

  DLX_INLINE void pass(py::Ref value) {
    passed_.push_back(value.get());
    owned_.push_back(std::move(value));
  }

  // As Python's own length and items, for the sake of their errors.
  void pass_grid(PyObject* grid) {
    static PyObject* const kNumbers = py::checked(Py_BuildValue("iii", 0, 1, 2)).release();
    const bool is_tuple = PyTuple_CheckExact(grid);
    const Py_ssize_t axes = is_tuple ? PyTuple_GET_SIZE(grid) : PyObject_Length(grid);
    if (axes < 0) throw py::PythonError();
    for (Py_ssize_t axis = 0; axis < 3; ++axis) {
      if (axis != 0 && axis >= axes) {
        passed_.push_back(items(kNumbers)[1]);
      } else if (is_tuple && axis < axes) {
        passed_.push_back(items(grid)[axis]);
      } else {
        pass(py::checked(PyObject_GetItem(grid, items(kNumbers)[axis])));
      }
    }
  }

  // Only now are the addresses final, since a grid function may resize a tensor.
  void pass_values(bool is_bare) {
    for (size_t at = 0; is_bare && fits_plan_ && at < values_.size(); ++at) {
      void* address = nullptr;
      if (PyLong_CheckExact(values_[at]) || (sees(at) & kAnnotation) != 0) continue;
      if (find_address(values_[at], device_, address)) {
        owned_.push_back(py::checked(PyLong_FromVoidPtr(address)));
        values_[at] = owned_.back().get();
      }
    }
    if (is_bare && plan(kNests) == Py_True) return pass(tuple_of(values_));
    passed_.append(values_);
  }

  PyObject* function_;
  c10::ArrayRef<PyObject*> args_;  // the values of the keywords follow them
  PyObject *keywords_, *grid_;
  int device_ = 0;
  bool fits_plan_ = true;
  py::Ref caches_, plan_, key_;
  Objects values_;  // one for each parameter
  Objects passed_;  // to the launcher
  c10::SmallVector<py::Ref, 48> owned_;
};

}  // namespace torch_dlpack_ext::triton
