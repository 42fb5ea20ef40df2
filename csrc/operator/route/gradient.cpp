#include "gradient.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/SmallVector.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "../kernel/results.h"
#include "run.h"
#include "scopes.h"

namespace torch_dlpack_ext::op {
namespace {

py::Ref keyword_arguments(const Call& call) {
  const Signature& signature = call.route.signature;
  py::Ref keywords = py::checked(PyDict_New());
  for (size_t at = signature.positional; at < signature.parameters.size(); ++at) {
    if (PyDict_SetItem(keywords.get(), signature.parameters[at].name, call.values[at]) != 0) {
      throw py::PythonError();
    }
  }
  return keywords;
}

const Recorder& recorder_of(const Call& call) {
  return *call.lane->recorder;  // NOLINT(bugprone-unchecked-optional-access): decide() has seen it
}

// NULL where none is registered. Read at each call, as torch does.
py::Ref registered_function(const Recorder& recorder, PyObject* key) {
  PyObject* function = PyDict_GetItem(recorder.state, key);
  return py::Ref::share(function == Py_None ? nullptr : function);
}

// Whether an autograd.Function can do all that the write needs. Views and leaves that get a
// history need mutation.py, and so does a buffer that has one though it should not.
bool is_plain_write(PyObject* value, bool is_recorded) {
  if (value == Py_None) return true;
  const at::Tensor& tensor = unwrap(value);
  if (!is_recorded) return !tensor.requires_grad() || tensor.is_leaf();
  return !tensor.is_view() && !(tensor.requires_grad() && tensor.is_leaf());
}

template <class Item>
bool contains(c10::ArrayRef<Item> items, Item item) {
  return std::find(items.begin(), items.end(), item) != items.end();
}

// Empty for anything but a tuple.
c10::ArrayRef<PyObject*> items_of(PyObject* tuple) {
  if (!PyTuple_Check(tuple)) return {};
  return {&PyTuple_GET_ITEM(tuple, 0), static_cast<size_t>(PyTuple_GET_SIZE(tuple))};
}

Call& take_awaiting_call() {
  Call* call = std::exchange(NestedCall::awaiting_forward(), nullptr);
  if (call == nullptr) {
    dlx::fail(dlx::ErrorKind::kRuntime,
              "only the operator may run this forward; call the operator");
  }
  return *call;
}

// A kernel may change a list that it is given, and setup_context must not see that.
py::Ref run_kernel_on_copies_of_lists(Call& call) {
  c10::SmallVector<std::pair<PyObject**, PyObject*>, 4> replaced;
  c10::SmallVector<py::Ref, 4> copies;
  const auto restore = c10::make_scope_exit([&] {
    for (const auto& [place, list] : replaced) *place = list;
  });
  for (size_t at = 0; at < call.route.signature.parameters.size(); ++at) {
    PyObject*& value = call.values[at];
    if (!PyList_CheckExact(value)) continue;
    copies.push_back(py::checked(PyList_GetSlice(value, 0, PY_SSIZE_T_MAX)));
    replaced.emplace_back(&value, value);
    value = copies.back().get();
  }
  return run_kernel_of(call);
}

PyObject* dirty_tensors_name() {
  static PyObject* const name = py::intern("dirty_tensors");
  return name;
}

void set_attribute(PyObject* object, PyObject* name, const py::Ref& value) {
  if (PyObject_SetAttr(object, name, value.get()) != 0) throw py::PythonError();
}

void set_up_context(const Call& call, PyObject* setup, PyObject* context, PyObject* result) {
  static PyObject* const names =
      py::checked(Py_BuildValue("(NNNN)", py::intern("ctx"), py::intern("inputs"),
                                py::intern("output"), py::intern("keyword_only_inputs")))
          .release();
  static PyObject* const three_names = py::checked(PyTuple_GetSlice(names, 0, 3)).release();
  const Signature& signature = call.route.signature;
  const py::Ref inputs = tuple_of(call.values, signature.positional);
  const py::Ref keywords = signature.keywords != nullptr ? keyword_arguments(call) : py::Ref();
  PyObject* const arguments[] = {context, inputs.get(), result, keywords.get()};
  // Torch's own Function takes one extra input, so setup_context expects one more entry in
  // needs_input_grad.
  static PyObject* const needs_name = py::intern("needs_input_grad");
  static PyObject* const one_more = py::checked(PyTuple_Pack(1, Py_False)).release();
  const py::Ref needs = py::checked(PyObject_GetAttr(context, needs_name));
  set_attribute(context, needs_name, py::checked(PySequence_Concat(needs.get(), one_more)));
  py::checked(PyObject_Vectorcall(setup, arguments, 0, keywords ? names : three_names));
  set_attribute(context, needs_name, needs);
}

// Whether setup_context has saved only arguments and results, and of the mutated memory only the
// arguments that it has marked as dirty. saved.py deals with anything else.
bool has_saved_plainly(const Call& call, PyObject* context, c10::ArrayRef<PyObject*> results) {
  static PyObject* const saves[] = {py::intern("to_save"), py::intern("saved_for_forward")};
  const c10::ArrayRef<PyObject*> arguments(call.values, call.route.signature.parameters.size());
  const py::Ref marked = py::checked(PyObject_GetAttr(context, dirty_tensors_name()));
  const auto is_plain = [&](PyObject* each, const std::vector<size_t>& mutated) {
    if (!is_tensor(each)) return true;
    const auto shares = [&](size_t at) {
      return has_alias(call.values[at], each, Aliases::kNoCommonMemory);
    };
    return (contains(arguments, each) || contains(results, each)) &&
           (contains(items_of(marked.get()), each) ||
            std::none_of(mutated.begin(), mutated.end(), shares));
  };
  for (PyObject* name : saves) {
    const py::Ref saved = py::checked(PyObject_GetAttr(context, name));
    for (PyObject* each : items_of(saved.get())) {
      if (!is_plain(each, call.route.signature.mutated)) return false;
    }
  }
  const py::Ref attributes = py::checked(PyObject_GenericGetDict(context, nullptr));
  PyObject* attribute = nullptr;
  for (Py_ssize_t at = 0; PyDict_Next(attributes.get(), &at, nullptr, &attribute) != 0;) {
    if (!is_plain(attribute, call.route.signature.recorded) || PyList_CheckExact(attribute) ||
        PyDict_CheckExact(attribute)) {
      return false;
    }
    for (PyObject* item : items_of(attribute)) {
      if (!PyLong_Check(item) && !PyFloat_Check(item)) return false;
    }
  }
  return true;
}

// The Function's outputs: the results, and then the mutated arguments that get a history.
py::Ref mark_mutated(const Call& call, PyObject* context, const py::Ref& result, bool is_set_up) {
  const Signature& signature = call.route.signature;
  c10::SmallVector<PyObject*, 8> outputs;
  for (size_t at = 0; at < signature.results.size(); ++at) {
    outputs.push_back(signature.results.size() == 1 ? result.get()
                                                    : PyTuple_GET_ITEM(result.get(), at));
  }
  if (is_set_up && !has_saved_plainly(call, context, outputs)) {
    const py::Ref values = tuple_of(call.values, signature.parameters.size());
    py::checked(PyObject_CallFunctionObjArgs(recorder_of(call).check_saved, context, values.get(),
                                             result.get(), nullptr));
  }
  c10::SmallVector<PyObject*, 8> dirty;
  for (const size_t at : signature.recorded) {
    outputs.push_back(call.values[at]);
    if (call.values[at] != Py_None) dirty.push_back(call.values[at]);
  }
  set_attribute(context, dirty_tensors_name(), tuple_of(dirty.data(), dirty.size()));
  return signature.recorded.empty() ? result : tuple_of(outputs.data(), outputs.size());
}

}  // namespace

py::Ref run_with_gradient(Call& call) {
  const Signature& signature = call.route.signature;
  const Recorder& recorder = recorder_of(call);
  size_t passed = signature.positional;
  while (passed > 0 && (call.defaulted >> (passed - 1) & 1) != 0) --passed;
  const py::Ref inputs = tuple_of(call.values, passed);
  bool is_native =
      recorder.apply != nullptr &&
      (signature.recorded.empty() || registered_function(recorder, recorder.backward_key));
  for (const size_t at : signature.mutated) {
    is_native =
        is_native && is_plain_write(call.values[at], contains<size_t>(signature.recorded, at));
  }
  const Assigned awaiting(NestedCall::awaiting_forward(), &call);
  if (!is_native) {
    return py::checked(PyObject_CallFunctionObjArgs(recorder.record, inputs.get(),
                                                    keyword_arguments(call).get(), nullptr));
  }
  py::Ref outputs = py::checked(PyObject_Call(recorder.apply, inputs.get(), nullptr));
  if (signature.recorded.empty()) return outputs;
  const auto count = static_cast<Py_ssize_t>(signature.results.size());
  if (count < 2) return py::Ref::share(count == 0 ? Py_None : PyTuple_GET_ITEM(outputs.get(), 0));
  return py::checked(PyTuple_GetSlice(outputs.get(), 0, count));
}

py::Ref run_recorded_kernel() { return run_kernel_on_copies_of_lists(take_awaiting_call()); }

py::Ref run_forward(PyObject* context) {
  Call& call = take_awaiting_call();
  const Excluded unrecorded(call.thread, c10::autograd_dispatch_keyset);
  py::Ref result = run_kernel_on_copies_of_lists(call);
  const Recorder& recorder = recorder_of(call);
  const py::Ref setup = registered_function(recorder, recorder.setup_key);
  if (setup) set_up_context(call, setup.get(), context, result.get());
  if (call.route.signature.mutated.empty()) return result;
  return mark_mutated(call, context, result, static_cast<bool>(setup));
}

}  // namespace torch_dlpack_ext::op
