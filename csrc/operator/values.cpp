#include "values.h"

#include <optional>
#include <string_view>
#include <utility>

namespace torch_dlpack_ext::op {
namespace {

// The name in `torch` of the class that stands for a type; NULL for none.
const char* class_name_of(c10::TypeKind kind, bool is_item) {
  if (kind == c10::TypeKind::DeviceObjType) return "device";
  if (kind == c10::TypeKind::GeneratorType) return "Generator";
  if (is_item) return nullptr;  // the dispatcher hands on a list of enumerations as numbers
  if (kind == c10::TypeKind::ScalarTypeType) return "dtype";
  if (kind == c10::TypeKind::LayoutType) return "layout";
  return kind == c10::TypeKind::MemoryFormatType ? "memory_format" : nullptr;
}

ValueType::Kind kind_of(c10::TypeKind kind) {
  using Kind = ValueType::Kind;
  switch (kind) {
    case c10::TypeKind::TensorType:
      return Kind::kTensor;
    case c10::TypeKind::IntType:
    case c10::TypeKind::SymIntType:
      return Kind::kInt;
    case c10::TypeKind::FloatType:
    case c10::TypeKind::SymFloatType:
      return Kind::kFloat;
    case c10::TypeKind::BoolType:
    case c10::TypeKind::SymBoolType:
      return Kind::kBool;
    case c10::TypeKind::NumberType:
      return Kind::kScalar;
    case c10::TypeKind::StringType:
      return Kind::kString;
    case c10::TypeKind::PyObjectType:
      return Kind::kOpaque;
    default:
      return Kind::kOther;
  }
}

bool is_numpy_scalar(PyObject* value) {
  const std::string_view name = Py_TYPE(value)->tp_name;
  return name.substr(0, 6) == "numpy." && name != "numpy.ndarray";
}

}  // namespace

ValueType::ValueType(const c10::TypePtr& type, const Reader& reader) : whole(type), item(type) {
  const auto enter = [this](c10::TypeKind wrapper) {
    if (item->kind() != wrapper) return false;
    item = item->containedType(0);
    return true;
  };
  is_optional = enter(c10::TypeKind::OptionalType);
  is_list = enter(c10::TypeKind::ListType);
  boxed_item = item;
  has_optional_items = is_list && enter(c10::TypeKind::OptionalType);
  kind = kind_of(item->kind());
  if (!has_optional_items) {  // a SymInt[] of plain numbers is an int[]
    if (kind == Kind::kInt) boxed_item = c10::IntType::get();
    if (kind == Kind::kFloat) boxed_item = c10::FloatType::get();
    if (kind == Kind::kBool) boxed_item = c10::BoolType::get();
  }
  if (const char* name = class_name_of(item->kind(), is_list)) {
    kind = Kind::kExact;
    exact = reader.on(py::checked(PyImport_ImportModule("torch")).get()).object(name);
  }
}

c10::IValue box(PyObject* value, const c10::TypePtr& type) {
  return torch::jit::toIValue({value}, type, std::nullopt);
}

py::Ref unbox(c10::IValue value) { return torch::jit::toPyObject(std::move(value)); }

bool overrides_functions(PyObject* tensor) {
  if (at::impl::PythonTorchFunctionTLS::get_disabled_state() != at::impl::ENABLED) return false;
  return py::checked(PyObject_GetAttr(tensor, TorchNames::torch_function_name)).get() !=
         TorchNames::no_torch_function;
}

bool is_inert(PyObject* object) {
  return !PyList_Check(object) && !PyTuple_Check(object) &&
         _PyType_Lookup(Py_TYPE(object), TorchNames::torch_function_name) == nullptr;
}

py::Ref convert_unusual(const ValueType& type, PyObject* value) {
  using Kind = ValueType::Kind;
  if (!is_inert(value)) return {};
  if (type.kind == Kind::kInt && PyLong_Check(value)) {
    int overflow = 0;
    const long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
    return overflow == 0 ? py::checked(PyLong_FromLongLong(number)) : py::Ref();
  }
  const bool is_number = PyLong_Check(value) || PyFloat_Check(value) || PyComplex_Check(value) ||
                         is_numpy_scalar(value);
  // Of the classes, only a device has another usual form, which is its name.
  if (!PyUnicode_Check(value) && (!is_number || type.kind == Kind::kExact)) return {};
  try {
    return unbox(box(value, type.item));
  } catch (const std::exception&) {
    // The call then goes to the dispatcher, which raises its own error.
    PyErr_Clear();
    return {};
  }
}

bool are_equal(PyObject* left, PyObject* right) {
  if (Py_TYPE(left) != Py_TYPE(right)) return false;
  if (PyFloat_CheckExact(left)) return PyFloat_AS_DOUBLE(left) == PyFloat_AS_DOUBLE(right);
  if (left == right) return true;
  if (!PyList_CheckExact(left)) return PyObject_RichCompareBool(left, right, Py_EQ) == 1;
  bool equal = PyList_GET_SIZE(left) == PyList_GET_SIZE(right);
  for (Py_ssize_t at = 0; equal && at < PyList_GET_SIZE(left); ++at) {
    equal = are_equal(PyList_GET_ITEM(left, at), PyList_GET_ITEM(right, at));
  }
  return equal;
}

}  // namespace torch_dlpack_ext::op
