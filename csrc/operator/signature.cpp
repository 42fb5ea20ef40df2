#include "signature.h"

#include <algorithm>

#include "attributes.h"

namespace torch_dlpack_ext::op {
namespace {

namespace py = dlx::python;

ValueType read_type(PyObject* description) {
  using Kind = ValueType::Kind;
  py::Ref base = attribute(description, "base");
  const auto is = [&](const void* type) { return base.get() == type; };
  const Kind kind = is(THPVariableClass)        ? Kind::kTensor
                    : is(&PyLong_Type)          ? Kind::kInt
                    : is(&PyFloat_Type)         ? Kind::kFloat
                    : is(&PyUnicode_Type)       ? Kind::kString
                    : PyTuple_Check(base.get()) ? Kind::kScalar
                                                : Kind::kExact;
  return {kind, flag_attribute(description, "optional"), flag_attribute(description, "is_list"),
          flag_attribute(description, "optional_items"), std::move(base)};
}

py::Ref read_keywords(PyObject* description, const char* name) {
  const py::Ref names = py::checked(PySequence_Tuple(attribute(description, name).get()));
  return PyTuple_GET_SIZE(names.get()) == 0 ? py::Ref() : names;
}

size_t count_of(const py::Ref& names) { return names ? PyTuple_GET_SIZE(names.get()) : 0; }

}  // namespace

Signature::Signature(PyObject* description)
    : keywords(read_keywords(description, "keywords")),
      kernel_keywords(read_keywords(description, "kernel_keywords")) {
  for_each_item(description, "parameters", [&](PyObject* parameter) {
    const ValueType type = read_type(attribute(parameter, "type").get());
    if (flag_attribute(parameter, "mutated")) mutated.push_back(parameters.size());
    parameters.push_back(
        {attribute(parameter, "name"), type,
         flag_attribute(parameter, "has_default") ? attribute(parameter, "default") : py::Ref(),
         type.kind == ValueType::Kind::kTensor && !type.is_list});
  });
  for_each_item(description, "results",
                [&](PyObject* type) { results.push_back(read_type(type)); });
  for_each_item(description, "outputs", [&](PyObject* output) {
    py::Ref make = given_attribute(output, "make");
    const size_t like = make ? 0 : number_attribute(output, "like");
    outputs.push_back({number_attribute(output, "position"), like, std::move(make)});
  });
  positional = parameters.size() - count_of(keywords);
  kernel_positional = parameters.size() + outputs.size() - count_of(kernel_keywords);
  if (parameters.size() + outputs.size() > kMostArguments) {
    dlx::fail(dlx::ErrorKind::kValue, "the direct route takes at most ", kMostArguments,
              " arguments");
  }
}

bool Signature::bind_by_name(PyObject* const* args, size_t given, PyObject* names,
                             PyObject** values) const {
  if (given > positional) return false;
  std::copy_n(args, given, values);
  std::fill(values + given, values + parameters.size(), nullptr);
  for (Py_ssize_t at = 0; names != nullptr && at < PyTuple_GET_SIZE(names); ++at) {
    // Names in source code are interned, as ours are. The registered route finds any other.
    size_t index = given;
    while (index < parameters.size() &&
           parameters[index].name.get() != PyTuple_GET_ITEM(names, at)) {
      ++index;
    }
    if (index == parameters.size()) return false;
    values[index] = args[given + at];
  }
  for (size_t at = given; at < parameters.size(); ++at) {
    if (values[at] == nullptr) values[at] = parameters[at].default_value.get();
    if (values[at] == nullptr) return false;
  }
  return true;
}

}  // namespace torch_dlpack_ext::op
