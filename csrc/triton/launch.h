// JITFunction.run for a launch whose kernel Triton has chosen before.
//
// We keep Triton's own key under ours, in the function's own cache of keys. So what we remember
// dies with that cache, and the kernel is looked up where Triton would look.
#pragma once

#include "call.h"

#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <utility>

#include "key.h"

namespace torch_dlpack_ext::triton {

// Triton reads a tensor through its Python methods, which a mode would see.
inline bool is_watched() {
  return at::impl::torch_function_mode_enabled() || op::is_frame_evaluation_hooked();
}

class Launch {
 public:
  explicit Launch(const binding::MethodCall& call) : call_(call) {}

  // Says why the launch is Triton's, or returns NULL. Nothing has run in either case.
  const char* prepare() {
    if (call_.count() == 0) return "it has no kernel";
    function_ = call_.args[0];
    // Guard "own class"
    if (!op::has_type(function_, known.function)) return "the kernel has a class of its own";
    // Guard "mode"
    if (is_watched()) return "a torch function mode or Dynamo is watching";
    device_ = c10::impl::getDeviceGuardImpl(c10::kCUDA)->getDevice().index();
    if (const char* obstacle = find_plan()) return obstacle;
    // Guard "hook before the run"
    if (is_true(attribute(function_, NAME("pre_run_hooks")))) return "the kernel has a hook";
    for (PyObject* name : {NAME("launch_enter_hook"), NAME("launch_exit_hook")}) {
      // Guard "launch hook"
      if (has_calls(attribute(plan(kKnobs), name))) return "Triton has a hook for launches";
    }
    for (PyObject* each : items(plan(kExpected))) {
      // Guard "changed Triton"
      if (attribute(items(each)[0], items(each)[1]).get() != items(each)[2]) {
        return "Triton instruments its kernels, has another driver, or has a replaced function";
      }
    }
    // Guard "changed global"
    if (has_changed_global()) return "a global that the kernel uses has changed";
    return make_key();
  }

  // Borrowed, or NULL where Triton has yet to choose.
  PyObject* find_kernel() const {
    PyObject* their_key = find(cache(kKeys), key_.get());
    PyObject* kernel = their_key != nullptr ? find(cache(kKernels), their_key) : nullptr;
    return kernel != nullptr && op::has_type(kernel, known.compiled) ? kernel : nullptr;
  }

  // `kernel` is what Triton's own run has returned for this launch.
  void remember(PyObject* kernel) const {
    PyObject* their_key = nullptr;
    PyObject* each = nullptr;
    for (Py_ssize_t at = 0; PyDict_Next(cache(kKernels), &at, &their_key, &each) != 0;) {
      if (each != kernel) continue;
      if (PyDict_SetItem(cache(kKeys), key_.get(), their_key) != 0) throw py::PythonError();
      return;
    }
  }

  py::Ref run(py::Ref kernel) {
    const py::Ref stream = call(plan(kStreamOf), {device_number_.get()});
    py::Ref grid = py::Ref::share(grid_);
    const py::Ref bound = PyCallable_Check(grid_) != 0 ? ask_for_grid(grid) : py::Ref();
    const Py_ssize_t axes = PyObject_Length(grid.get());
    if (axes < 0) throw py::PythonError();
    for (Py_ssize_t axis = 0; axis < 3; ++axis) {
      const py::Ref index = py::checked(PyLong_FromSsize_t(axis));
      pass(py::checked(axis == 0 || axis < axes ? PyObject_GetItem(grid.get(), index.get())
                                                : PyLong_FromLong(1)));
    }
    pass(stream);
    py::Ref launcher = attribute(kernel.get(), NAME("_run"));
    if (launcher.get() == Py_None) launcher = attribute(kernel.get(), NAME("run"));
    pass(attribute(kernel.get(), NAME("function")));
    pass_launch(launcher, attribute(kernel.get(), NAME("packed_metadata")));
    call(launcher.get(), passed_);
    return kernel;
  }

 private:
  // The first two items of a function's entry in `device_caches`.
  enum Cache : uint8_t { kKernels, kKeys };
  // As Plan in _triton/plan.py.
  enum Plan : uint8_t {
    kPositions,
    kSees,
    kDefaults,
    kKnobs,
    kExpected,
    kKeyed,
    kStreamOf,
    kNests,
    kMissing
  };

  PyObject* cache(Cache which) const { return PyTuple_GET_ITEM(caches_.get(), which); }
  PyObject* plan(Plan field) const { return PyTuple_GET_ITEM(plan_.get(), field); }
  uint8_t sees(size_t at) const { return PyBytes_AS_STRING(plan(kSees))[at]; }

  static bool has_calls(const py::Ref& hook) {
    if (!op::has_type(hook.get(), known.hook_chain)) return hook.get() != Py_None;
    return is_true(attribute(hook.get(), NAME("calls")));
  }

  const char* find_plan() {
    device_number_ = py::checked(PyLong_FromLong(device_));
    const py::Ref by_device = attribute(function_, NAME("device_caches"));
    caches_ = py::Ref::share(find(by_device.get(), device_number_.get()));
    if (!caches_) return "it is the kernel's first launch on this device";
    plan_ = py::Ref::share(find(cache(kKeys), known.make_plan));
    if (!plan_) plan_ = call(known.make_plan, {caches_.get()});
    return PyTuple_Check(plan_.get()) ? nullptr : PyUnicode_AsUTF8(plan_.get());
  }

  // Two constexprs compare as their values do, but through Python.
  bool has_changed_global() const {
    const auto plain = [](PyObject* value) {
      const bool is_wrapped = op::has_type(value, known.constant);
      return is_wrapped ? attribute(value, NAME("value")) : py::Ref::share(value);
    };
    const py::Ref used = attribute(function_, NAME("used_global_vals"));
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
    const char* const unknown =
        "an argument is no plain tensor on the current GPU, and no value "
        "that we know";
    const auto defaults = items(plan(kDefaults));
    if (static_cast<size_t>(call_.count()) > defaults.size() + 1) return misfit;
    PyObject* const* given = call_.args + call_.count();
    values_.assign(call_.args + 1, given);
    values_.resize(defaults.size(), nullptr);
    Key key(device_);
    PyObject* warmup = nullptr;
    for (PyObject* name : items(call_.keywords)) {
      PyObject* value = *given++;
      if (is_same_name(name, NAME("grid"))) {
        grid_ = value;
      } else if (is_same_name(name, NAME("warmup"))) {
        warmup = value;
      } else if (PyObject* position = find(plan(kPositions), name)) {
        // Guard "argument given twice"
        if (values_[PyLong_AsSize_t(position)] != nullptr) return misfit;
        values_[PyLong_AsSize_t(position)] = value;
      } else {
        // Guard "name of an option"
        if (!key.add(name)) return unknown;
        // Guard "value of an option"
        if (!key.add(value)) return unknown;
      }
    }
    // Guard "warm-up"
    if (warmup != Py_False) return "it is a warm-up";
    if (grid_ == Py_None) return misfit;
    for (size_t at = 0; at < values_.size(); ++at) {
      if (values_[at] == nullptr) values_[at] = defaults[at];
      if (values_[at] == plan(kMissing)) return misfit;
      if (!key.add(values_[at], sees(at))) return unknown;
    }
    // Guard "debug switch of the kernel"
    if (!key.add(attribute(function_, NAME("debug")).get())) return unknown;
    for (PyObject* each : items(plan(kKeyed))) {
      // Guard "switch of Triton"
      if (!key.add(attribute(items(each)[0], items(each)[1]).get())) return unknown;
    }
    key_ = key.finish();
    return nullptr;
  }

  // Triton launches with what the function leaves in its dict. Returns the owner of those values.
  py::Ref ask_for_grid(py::Ref& grid) {
    const py::Ref bound = py::checked(PyDict_Copy(plan(kPositions)));
    PyObject* name = nullptr;
    Py_ssize_t at = 0;
    for (PyObject* value : values_) {
      PyDict_Next(plan(kPositions), &at, &name, nullptr);
      if (PyDict_SetItem(bound.get(), name, value) != 0) throw py::PythonError();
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

  void pass(py::Ref value) {
    passed_.push_back(value.get());
    owned_.push_back(std::move(value));
  }

  // Goes past the launcher's Python half where that has nothing to allocate.
  void pass_launch(py::Ref& launcher, const py::Ref& metadata) {
    const auto field = [&](PyObject* name) { return attribute(launcher.get(), name); };
    bool is_bare = op::has_type(launcher.get(), known.launcher);
    for (PyObject* name : {NAME("global_scratch_size"), NAME("profile_scratch_size")}) {
      // Guard "scratch memory"
      if (is_bare && is_true(field(name))) is_bare = false;
    }
    const bool nests = is_bare && plan(kNests) == Py_True;
    if (is_bare) {
      pass(field(NAME("launch_cooperative_grid")));
      pass(field(NAME("launch_pdl")));
    }
    if (is_bare && !nests) passed_.append(2, Py_None);  // scratch memory
    pass(metadata);
    passed_.append(nests ? 5 : 3, Py_None);  // the hooks and their data; scratch memory
    if (nests) {
      pass(field(NAME("arg_annotations")));
      pass(field(NAME("kernel_signature")));
    }
    const size_t first = passed_.size();
    // Only now are the addresses final, since a grid function may resize a tensor.
    for (size_t at = 0; at < values_.size(); ++at) {
      void* address = nullptr;
      const bool is_pointer = is_bare && fits_plan_ && (sees(at) & kAnnotation) == 0;
      if (is_pointer && find_address(values_[at], device_, address)) {
        pass(py::checked(PyLong_FromVoidPtr(address)));
      } else {
        passed_.push_back(values_[at]);
      }
    }
    if (nests) pass(tuple_of(c10::ArrayRef<PyObject*>(passed_).slice(first)));
    if (nests) passed_.erase(passed_.begin() + first, passed_.end() - 1);
    if (is_bare) launcher = field(NAME("launch"));
  }

  const binding::MethodCall& call_;
  PyObject* function_ = nullptr;
  PyObject* grid_ = Py_None;
  int device_ = 0;
  bool fits_plan_ = true;
  py::Ref device_number_, caches_, plan_, key_;
  Objects values_;  // one for each parameter
  Objects passed_;  // to the launcher
  c10::SmallVector<py::Ref, 48> owned_;
};

}  // namespace torch_dlpack_ext::triton
