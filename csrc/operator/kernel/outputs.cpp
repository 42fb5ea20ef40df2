#include "outputs.h"

#include <c10/util/SmallVector.h>
#include <dlx/core/overlap.h>
#include <torch/csrc/Dtype.h>

#include "../../table/torch/allocate.h"
#include "../../table/torch/errors.h"
#include "../../table/torch/import.h"
#include "../values.h"
#include "shapes.h"

namespace torch_dlpack_ext::op {
namespace {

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

// Python words the refusal.
DLX_COLD void check_buffers_in_python(const Signature& signature, PyObject* const* values) {
  py::checked(
      PyObject_Vectorcall(signature.check_buffers, values, signature.parameters.size(), nullptr));
}

DLX_NOINLINE bool share_a_byte(const c10::TensorImpl& left, const c10::TensorImpl& right) {
  const auto describe = [](const c10::TensorImpl& impl) {
    const auto& extents = impl.*Fields::kExtents;
    return DLTensor{const_cast<void*>(readable_data(*storage_of(impl))),
                    dlx::kCpu,
                    static_cast<int32_t>(extents.size()),
                    {kDLUInt, 8, static_cast<uint16_t>(impl.itemsize())},
                    const_cast<int64_t*>(extents.sizes_data()),
                    const_cast<int64_t*>(extents.strides_data()),
                    impl.*Fields::kOffset * impl.itemsize()};
  };
  return dlx::overlap_of(dlx::View(describe(left)), dlx::View(describe(right))) !=
         dlx::Overlap::kNone;
}

// By addresses, since a round trip through DLPack puts a second storage on the same memory.
DLX_INLINE bool overlaps(const c10::TensorImpl& buffer, const c10::TensorImpl& other) {
  using dlx::libtorch::addresses_of;
  return storage_of(other) != nullptr &&
         addresses_of(*storage_of(buffer)).meet(addresses_of(*storage_of(other))) &&
         share_a_byte(buffer, other);
}

// The tensors are dense, and on one device.
DLX_INLINE py::Ref obtain_output(const Signature& signature, PyObject* const* values,
                                 PyObject* const* buffer, c10::IntArrayRef shape,
                                 c10::ScalarType dtype, const c10::TensorImpl& on_device_of) {
  if (buffer == nullptr) return new_output(shape, dtype, on_device_of.device());
  const c10::TensorImpl& given = *unwrap(*buffer).unsafeGetTensorImpl();
  const auto& extents = given.*Fields::kExtents;
  bool fits =
      given.dtype() == dtype && Fields::is_row_major(given) && extents.size() == shape.size();
  for (size_t axis = 0; fits && axis < shape.size(); ++axis) {
    fits = extents.sizes_data()[axis] == shape[axis];
  }
  // A lazy clone gets memory of its own now, as the kernel's write would give it.
  if (fits) writable_data(*storage_of(given));
  for (PyObject* const* other = values; other != buffer; ++other) {
    for_each_tensor(*other, [&](const at::Tensor& tensor) DLX_INLINE_LAMBDA {
      fits = fits && !overlaps(given, *tensor.unsafeGetTensorImpl());
    });
  }
  if (DLX_UNLIKELY(!fits)) check_buffers_in_python(signature, values);
  return py::Ref::share(*buffer);
}

PyObject* first_tensor(const Signature& signature, PyObject* const* values) {
  for (size_t at = 0; at < signature.first_buffer; ++at) {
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
    int64_t size = 0;
    if (!read_int(PySequence_Fast_GET_ITEM(value, at), size) || size < 0) return false;
    shape.push_back(size);
  }
  return dlx::has_strides({shape.data(), shape.size()});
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
      dtype_from_(description.optional("dtype_from") != nullptr ? description.number("dtype_from")
                                                                : -1),
      describe_(description.optional("describe")),
      make_(description.object("make")) {}

// The usual results of the function are read here. Python has the word on any other.
DLX_NOINLINE py::Ref Output::obtain_described(const Signature& signature, PyObject* const* values,
                                              PyObject* const* buffer) const {
  // Take the first tensor before calling the user's function, which may change a list of them.
  const py::Ref first = py::Ref::share(first_tensor(signature, values));
  const py::Ref described = py::checked(
      PyObject_Vectorcall(describe_, values, signature.positional, signature.own_keywords));
  PyObject* sizes = described.get();
  const at::Tensor& like = unwrap(first.get());
  if (is_tensor(sizes)) {
    // Read the sizes here only if the tensor is an argument, since those are known to be plain.
    for (size_t at = 0; at < signature.first_buffer; ++at) {
      if (values[at] != sizes) continue;
      const at::Tensor& model = unwrap(sizes);
      return obtain_output(signature, values, buffer, model.sizes(), model.scalar_type(),
                           *model.unsafeGetTensorImpl());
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
    return obtain_output(signature, values, buffer, shape, dtype, *like.unsafeGetTensorImpl());
  }
  if (buffer != nullptr) {
    check_buffers_in_python(signature, values);
    return py::Ref::share(*buffer);
  }
  return py::checked(PyObject_CallFunctionObjArgs(make_, described.get(), first.get(), nullptr));
}

DLX_INLINE py::Ref Output::obtain(const Signature& signature, PyObject* const* values,
                                  const int64_t*& shapes, PyObject* const* buffer) const {
  if (describe_ != nullptr) return obtain_described(signature, values, buffer);
  const c10::TensorImpl& like =
      // NOLINTNEXTLINE(*.NullDereference): that buffers are absent does not make `values` NULL
      *unwrap(like_ >= 0 ? values[like_] : first_tensor(signature, values)).unsafeGetTensorImpl();
  c10::IntArrayRef shape = (like.*Fields::kExtents).sizes_arrayref();
  if (has_shape_) {
    // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): its operator has matched the shapes
    shape = {shapes + 1, static_cast<size_t>(*shapes)};
    shapes = shape.end();
  }
  std::optional<c10::ScalarType> dtype = dtype_;
  if (DLX_UNLIKELY(dtype_from_ >= 0)) {
    dtype = as_dtype(values[dtype_from_]);  // NOLINT(*.NullDereference): as above
    if (dtype && c10::isQIntType(*dtype)) {
      dlx::fail(dlx::ErrorKind::kValue, "an output cannot be quantized; use an integer dtype");
    }
  }
  return obtain_output(signature, values, buffer, shape,
                       dtype ? *dtype : c10::typeMetaToScalarType(like.dtype()), like);
}

}  // namespace torch_dlpack_ext::op
