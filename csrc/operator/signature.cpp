#include "signature.h"

#include <algorithm>

namespace torch_dlpack_ext::op {

Signature::Signature(const c10::FunctionSchema& schema, const Reader& description)
    : keywords(description.tuple("keywords")),
      own_keywords(keywords),
      check_buffers(description.optional("check_buffers")) {
  description.for_each("parameters", [&](const Reader& parameter) {
    const c10::Argument& argument = schema.arguments().at(parameters.size());
    const ValueType type(argument.real_type(), description);
    const bool has_default = argument.default_value().has_value();
    has_defaults |= has_default;
    positional += argument.kwarg_only() ? 0 : 1;
    if (parameter.flag("is_mutated")) mutated.push_back(parameters.size());
    parameters.push_back({type, type.kind == ValueType::Kind::kTensor && !type.is_list,
                          parameter.object("name"),
                          has_default ? parameter.object("schema_default") : nullptr,
                          has_default && !type.is_list ? parameter.object("default") : nullptr});
  });
  if (parameters.size() != schema.arguments().size() || parameters.size() > kMostParameters) {
    dlx::fail(dlx::ErrorKind::kValue, "the dispatcher has another schema for ", schema.name());
  }
  description.for_each("recorded", [&](const Reader& at) { recorded.push_back(at.as_number()); });
  first_buffer = parameters.size();
  if (PyObject* buffers = description.tuple("buffers")) {
    first_buffer -= PyTuple_GET_SIZE(buffers);
    const auto own = static_cast<Py_ssize_t>(first_buffer - positional);
    own_keywords = own == 0
                       ? nullptr
                       : description.keep(dlx::python::checked(PyTuple_GetSlice(keywords, 0, own)));
  }
  for (const c10::Argument& result : schema.returns()) {
    ValueType& type = results.emplace_back(result.real_type(), description);
    // The dispatcher returns an enumeration as a number, and an undefined tensor as None.
    const bool is_device = type.item->kind() == c10::TypeKind::DeviceObjType;
    if (type.kind == ValueType::Kind::kExact && !is_device) type.kind = ValueType::Kind::kOther;
    if (type.kind == ValueType::Kind::kTensor && !type.is_list) type.is_optional = true;
  }
}

bool Signature::place(const Given& given, PyObject** values) const {
  if (given.count > positional) return false;
  std::copy_n(given.positional, given.count, values);
  std::fill(values + given.count, values + parameters.size(), nullptr);
  const auto rest = parameters.begin() + static_cast<ptrdiff_t>(given.count);
  for (size_t at = 0; at < given.named_count; ++at) {
    PyObject* name = given.names[at];
    // Names in source code are interned, as ours are. One that was built at run time may not be.
    auto found = std::find_if(rest, parameters.end(),
                              [name](const Parameter& each) { return each.name == name; });
    if (found == parameters.end() && PyUnicode_Check(name)) {
      found = std::find_if(rest, parameters.end(), [name](const Parameter& each) {
        return PyUnicode_Compare(each.name, name) == 0;
      });
    }
    if (found == parameters.end()) return false;
    values[found - parameters.begin()] = given.named[at];
  }
  for (size_t at = given.count; at < parameters.size(); ++at) {
    if (values[at] == nullptr && parameters[at].schema_default == nullptr) return false;
  }
  return true;
}

bool Signature::bind_by_name(const Given& given, PyObject** values) const {
  if (!place(given, values)) return false;
  for (size_t at = given.count; at < parameters.size(); ++at) {
    if (values[at] == nullptr) values[at] = parameters[at].schema_default;
  }
  return true;
}

uint64_t Signature::find_defaulted(PyObject* const* values) const {
  uint64_t defaulted = 0;
  for (size_t at = parameters.size(); at-- > 0;) {
    PyObject* usual = parameters[at].schema_default;
    if (usual != nullptr && are_equal(values[at], usual)) {
      defaulted |= uint64_t{1} << at;
    } else if (at < positional) {
      break;
    }
  }
  return defaulted;
}

}  // namespace torch_dlpack_ext::op
