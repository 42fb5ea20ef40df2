// Autotuner.run for a key that Triton has tuned. It remembers nothing: the tuner's own cache does.
#pragma once

#include "python_calls.h"

#include "../table/torch/describe.h"

namespace torch_dlpack_ext::triton {

// str(value.dtype), or nothing for a value without one. False for a value that may run code for it.
inline bool add_dtype_name(PyObject* value, Objects& key) {
  if (is_plain_tensor(value)) {
    static PyObject* names[static_cast<size_t>(c10::ScalarType::NumOptions)] = {};
    PyObject*& name = names[static_cast<size_t>(unwrap(value).scalar_type())];
    if (name == nullptr) {
      name = py::checked(PyObject_Str(attribute(value, NAME("dtype")).get())).release();
    }
    key.push_back(name);
    return true;
  }
  const PyTypeObject* type = Py_TYPE(value);
  for (PyObject* each : {known.dtype, known.constant, known.function, known.descriptor}) {
    if (op::has_type(value, each)) return true;
  }
  return value == Py_None || type == &PyLong_Type || type == &PyFloat_Type ||
         type == &PyBool_Type || type == &PyUnicode_Type || type == &PyTuple_Type;
}

// Empty where Triton has yet to tune.
inline py::Ref find_tuned_config(PyObject* tuner, const RunCall& call) {
  const py::Ref parameters =
      py::checked(PySequence_Tuple(attribute(tuner, NAME("arg_names")).get()));
  const auto all = items(parameters.get());
  const size_t count = call.values.size() - call.names.size() - 1;
  if (count > all.size()) return {};
  // The key has the dtypes in the order in which the arguments were given.
  Objects names(all.begin(), all.begin() + count);
  Objects values(call.values.begin() + 1, call.values.begin() + 1 + count);
  const auto position = [](c10::ArrayRef<PyObject*> among, PyObject* name) {
    const auto* found = std::find(among.begin(), among.end(), name);
    const auto is_it = [name](PyObject* each) { return is_same_name(each, name); };
    if (found == among.end()) found = std::find_if(among.begin(), among.end(), is_it);
    return static_cast<size_t>(found - among.begin());
  };
  for (size_t at = 0; at < call.names.size(); ++at) {
    const size_t found = position(all, call.names[at]);
    if (found < count) return {};
    if (found == all.size()) continue;
    names.push_back(all[found]);
    values.push_back(call.values[1 + count + at]);
  }
  Objects key;
  const py::Ref keys = py::checked(PySequence_Tuple(attribute(tuner, NAME("keys")).get()));
  for (PyObject* name : items(keys.get())) {
    if (!PyUnicode_CheckExact(name)) return {};
    if (const size_t at = position(names, name); at != names.size()) key.push_back(values[at]);
  }
  for (PyObject* value : values) {
    const bool is_known = add_dtype_name(value, key);
    // Guard "tuned argument of an unknown class"
    if (!is_known) return {};
  }
  const py::Ref cache = attribute(tuner, NAME("cache"));
  if (!PyDict_CheckExact(cache.get())) return {};
  return py::Ref::share(find(cache.get(), tuple_of(key).get()));
}

// Adds the configuration's keywords to the call, and returns their owner. Empty where Triton must.
inline py::Ref configure(PyObject* tuner, RunCall& call) {
  const py::Ref configs = attribute(tuner, NAME("configs"));
  const py::Ref config = PyObject_Length(configs.get()) > 1
                             ? find_tuned_config(tuner, call)
                             : py::checked(PySequence_GetItem(configs.get(), 0));
  if (!config || !op::has_type(config.get(), known.config)) return {};
  // Guard "changed configurations"
  if (_PyType_Lookup(Py_TYPE(config.get()), NAME("all_kwargs")) != known.all_kwargs) return {};
  // Guard "hook of a tuned configuration"
  if (attribute(config.get(), NAME("pre_hook")).get() != Py_None) return {};
  py::Ref keywords = py::checked(PyDict_Copy(attribute(config.get(), NAME("kwargs")).get()));
  for (PyObject* name : {NAME("num_warps"), NAME("num_ctas"), NAME("num_stages"), NAME("maxnreg"),
                         NAME("ir_override")}) {
    const py::Ref value = attribute(config.get(), name);
    if (value.get() != Py_None && PyDict_SetItem(keywords.get(), name, value.get()) != 0) return {};
  }
  PyObject* name = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t at = 0; PyDict_Next(keywords.get(), &at, &name, &value) != 0;) {
    // Guard "tuned keyword given twice"
    if (!PyUnicode_CheckExact(name) || !call.add(name, value)) return {};
  }
  if (PyObject_SetAttr(tuner, NAME("best_config"), config.get()) != 0 ||
      PyObject_SetAttr(tuner, NAME("nargs"), Py_None) != 0) {
    throw py::PythonError();
  }
  return keywords;
}

}  // namespace torch_dlpack_ext::triton
