#include "outputs.h"

#include <c10/util/SmallVector.h>
#include <torch/csrc/Dtype.h>

#include "../../torch/allocate.h"
#include "../../torch/errors.h"
#include "../../torch/import.h"
#include "shapes.h"

namespace torch_dlpack_ext::op {
namespace {

namespace py = dlx::python;

DLX_INLINE py::Ref new_output(c10::IntArrayRef shape, c10::ScalarType dtype, c10::Device device) {
  DLTensor layout{};
  layout.ndim = static_cast<int32_t>(shape.size());
  layout.shape = const_cast<int64_t*>(shape.data());
  try {
    return to_python(tensor_on(allocate_storage(shape, dtype, device), layout, dtype));
  } catch (...) {
    rethrow_as_refusal("allocate the result", dlx::ErrorKind::kRuntime);
  }
}

PyObject* first_tensor(const Signature& signature, PyObject* const* values) {
  for (size_t at = 0; at < signature.parameters.size(); ++at) {
    const bool is_list = PyList_CheckExact(values[at]);
    PyObject* const* items = is_list ? PySequence_Fast_ITEMS(values[at]) : &values[at];
    for (Py_ssize_t item = 0; item < (is_list ? PyList_GET_SIZE(values[at]) : 1); ++item) {
      if (is_tensor(items[item])) return items[item];
    }
  }
  dlx::fail(dlx::ErrorKind::kType, "an output needs a device; pass a tensor");
}

bool is_plain_sequence(PyObject* value) {
  return PyTuple_CheckExact(value) || PyList_CheckExact(value) ||
         has_type(value, TorchNames::size_type);
}

// False unless it is a valid shape of plain ints.
bool read_shape(PyObject* value, c10::SmallVectorImpl<int64_t>& shape) {
  if (!is_plain_sequence(value)) return false;
  for (Py_ssize_t at = 0; at < PySequence_Fast_GET_SIZE(value); ++at) {
    PyObject* size = PySequence_Fast_GET_ITEM(value, at);
    int overflow = 0;
    shape.push_back(PyLong_CheckExact(size) ? PyLong_AsLongLongAndOverflow(size, &overflow) : -1);
    if (shape.back() < 0) return false;
  }
  return has_strides(shape);
}

}  // namespace

std::optional<c10::ScalarType> as_dtype(PyObject* value) {
  if (!THPDtype_Check(value)) return std::nullopt;
  return reinterpret_cast<THPDtype*>(value)->scalar_type;
}

Output::Output(const Reader& description)
    : position(description.number("position")),
      like_(description.optional("like") != nullptr ? description.number("like") : -1),
      has_shape_(description.optional("shape") != nullptr),
      dtype_(as_dtype(description.object("dtype"))),
      describe_(description.optional("describe")),
      make_(description.object("make")) {}

// The usual results of the function are read here. Python has the word on any other.
DLX_NOINLINE py::Ref Output::allocate_described(const Signature& signature,
                                                PyObject* const* values) const {
  // Take the first tensor before calling the user's function, which may change a list of them.
  const py::Ref first = py::Ref::share(first_tensor(signature, values));
  const py::Ref described =
      py::checked(PyObject_Vectorcall(describe_, values, signature.positional, signature.keywords));
  PyObject* sizes = described.get();
  const at::Tensor& like = unwrap(first.get());
  if (is_tensor(sizes)) {
    // Read the sizes here only if the tensor is an argument, since those are known to be plain.
    for (size_t at = 0; at < signature.parameters.size(); ++at) {
      if (values[at] != sizes) continue;
      const at::Tensor& model = unwrap(sizes);
      return new_output(model.sizes(), model.scalar_type(), model.device());
    }
  }
  c10::ScalarType dtype = like.scalar_type();
  if (is_plain_sequence(sizes) && PySequence_Fast_GET_SIZE(sizes) == 2) {
    if (const auto given = as_dtype(PySequence_Fast_GET_ITEM(sizes, 1))) {
      dtype = *given;
      sizes = PySequence_Fast_GET_ITEM(sizes, 0);
    }
  }
  c10::SmallVector<int64_t, 8> shape;
  if (!c10::isQIntType(dtype) && read_shape(sizes, shape)) {
    return new_output(shape, dtype, like.device());
  }
  return py::checked(PyObject_CallFunctionObjArgs(make_, described.get(), first.get(), nullptr));
}

DLX_INLINE py::Ref Output::allocate(const Signature& signature, PyObject* const* values,
                                    const int64_t*& shapes) const {
  if (describe_ != nullptr) return allocate_described(signature, values);
  const c10::TensorImpl& like =
      *unwrap(like_ >= 0 ? values[like_] : first_tensor(signature, values)).unsafeGetTensorImpl();
  c10::IntArrayRef shape = (like.*Fields::kExtents).sizes_arrayref();
  if (has_shape_) {
    // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): its operator has matched the shapes
    shape = {shapes + 1, static_cast<size_t>(*shapes)};
    shapes = shape.end();
  }
  return new_output(shape, dtype_ ? *dtype_ : c10::typeMetaToScalarType(like.dtype()),
                    like.device());
}

}  // namespace torch_dlpack_ext::op
