// Covers all that we read from a tensor or write to one. Torch's side is asked through Python, so
// that none of it passes through the declarations that we compile.
#include "self_test.h"

#include <complex>
#include <cstdint>
#include <utility>

#include "convert/torch_function.h"
#include "torch/aten_path.h"
#include "torch/describe.h"
#include "torch/export.h"
#include "torch/import.h"
#include "torch/own/read_only.h"
#include "torch/torch_table.h"

namespace torch_dlpack_ext {
namespace {

void expect(bool holds, const char* what) {
  if (!holds) dlx::fail(dlx::ErrorKind::kRuntime, "self-test: torch disagrees about ", what);
}

template <class... Arguments>
py::Ref call(const py::Ref& object, const char* method, const char* format = nullptr,
             Arguments... arguments) {
  return py::checked(PyObject_CallMethod(object.get(), method, format, arguments...));
}

template <class... Arguments>
intptr_t ask(const py::Ref& object, const char* method, Arguments... arguments) {
  const py::Ref answer = call(object, method, arguments...);
  const auto number = reinterpret_cast<intptr_t>(PyLong_AsVoidPtr(answer.get()));
  if (PyErr_Occurred() != nullptr) throw py::PythonError();
  return number;
}

bool is_refused(const py::Ref& tensor) {
  try {
    table().borrow_no_sync(tensor.get());
  } catch (const py::PythonError& error) {
    return error.matches(PyExc_BufferError);
  }
  return false;
}

py::Ref new_tensor(DLDataType dtype) {
  int64_t shape[] = {4, 6};
  dlx::Tensor memory = table().allocate({nullptr, dlx::kCpu, 2, dtype, shape, nullptr, 0});
  const auto address = static_cast<intptr_t>(memory.view().address());
  const at::Tensor tensor = alias(memory.valid_view(), /*is_read_only=*/false);
  py::Ref object = to_python(tensor);
  // Check the object's layout first, since all that follows reads through it.
  expect(is_tensor(object.get()) && unwrap(object.get()).is_same(tensor), "the Python object");
  adopt(object.get(), std::move(memory));
  expect(ask(object, "data_ptr") == address, "data");
  expect(ask(object, "numel") == 24 && ask(object, "is_contiguous") == 1, "the shape");
  return object;
}

// Torch makes a strided view, and our round trip of it must have the same layout.
void test_layout() {
  const py::Ref base = new_tensor(dlx::dtype_of<float>);
  const py::Ref view = call(base, "as_strided", "(ii)(ii)i", 3, 2, 2, 7, 5);
  const dlx::Tensor exported = table().export_no_sync(view.get());
  const dlx::View seen = exported.view();
  const py::Ref back = to_python(alias(exported.valid_view(), /*is_read_only=*/false));
  for (const py::Ref& tensor : {view, back}) {
    expect(ask(tensor, "data_ptr") == static_cast<intptr_t>(seen.address()), "the offset");
    for (int axis = 0; axis < 2; ++axis) {
      expect(ask(tensor, "size", "i", axis) == seen.size(axis), "the shape");
      expect(ask(tensor, "stride", "i", axis) == seen.stride(axis), "strides");
    }
    expect(ask(tensor, "is_contiguous") == 0, "strides");
  }
  expect(ask(view, "storage_offset") == 5 && ask(back, "storage_offset") == 0, "the offset");
  constexpr int kBytesOfView = (5 + 2 * 2 + 7 + 1) * sizeof(float);
  const py::Ref storage = call(base, "untyped_storage");
  for (const int missing : {0, 1}) {
    call(storage, "resize_", "i", kBytesOfView - missing);
    expect(is_refused(view) == (missing != 0), "the storage's size");
  }
}

void test_dtypes(const py::Ref& torch) {
  const std::pair<const char*, DLDataType> samples[] = {{"float32", dlx::dtype_of<float>},
                                                        {"int64", dlx::dtype_of<int64_t>},
                                                        {"bool", dlx::dtype_of<bool>},
                                                        {"bfloat16", {kDLBfloat, 16, 1}}};
  for (const auto& [name, dtype] : samples) {
    const py::Ref tensor = new_tensor(dtype);
    expect(py::checked(PyObject_GetAttrString(tensor.get(), "dtype")).get() ==
                   py::checked(PyObject_GetAttrString(torch.get(), name)).get() &&
               dlx::same(table().borrow_no_sync(tensor.get()).dtype(), dtype),
           "a dtype");
  }
}

void test_lazy_values(const py::Ref& torch) {
  const py::Ref core = py::checked(PyObject_GetAttrString(torch.get(), "_C"));
  const py::Ref tensor = new_tensor(dlx::dtype_of<std::complex<float>>);
  for (const char* setter : {"_set_conj", "_set_neg"}) {
    for (PyObject* bit : {Py_True, Py_False}) {
      call(core, setter, "OO", tensor.get(), bit);
      expect(is_refused(tensor) == (bit == Py_True), "the conjugate or negative bit");
    }
  }
  const intptr_t shared = ask(tensor, "data_ptr");
  const py::Ref clone = call(tensor, "_lazy_clone");
  const dlx::Tensor reader = export_tensor(clone.get(), Access::kRead);
  expect(is_lazy_clone(*storage_of(*unwrap(clone.get()).unsafeGetTensorImpl())) &&
             static_cast<intptr_t>(reader.view().address()) == shared,
         "copy-on-write");
  const auto written = static_cast<intptr_t>(table().borrow_no_sync(clone.get()).address());
  expect(written != shared && written == ask(clone, "data_ptr"), "copy-on-write");
}

void test_hold() {
  py::Ref tensor = new_tensor(dlx::dtype_of<float>);
  const py::Ref watcher = py::checked(PyWeakref_NewRef(tensor.get(), nullptr));
  const auto is_alive = [&] { return call(watcher, "__call__").get() != Py_None; };
  dlx::Tensor exported = export_tensor(tensor.get());
  tensor = {};
  expect(is_alive(), "what keeps a tensor alive");
  exported = {};
  expect(!is_alive(), "what frees a tensor");
}

void test_read_only() {
  if (!can_copy_on_write(dlx::kCpu)) return;
  int64_t size = 1;
  float value = 1;
  const DLTensor constant{&value, dlx::kCpu, 1, dlx::dtype_of<float>, &size, nullptr, 0};
  const py::Ref tensor = to_python(alias(dlx::ValidView(constant), /*is_read_only=*/true));
  expect(ask(tensor, "data_ptr") != reinterpret_cast<intptr_t>(&value), "read-only memory");
}

}  // namespace

py::Ref test_table() {
  // Modes may have been entered before the import; they must not see the test.
  const NoTorchFunction unseen;
  const aten::PlainDispatch plain;
  const py::Ref torch = py::checked(PyImport_ImportModule("torch"));
  test_layout();
  test_dtypes(torch);
  test_lazy_values(torch);
  test_hold();
  test_read_only();
  return new_tensor(dlx::dtype_of<float>);
}

}  // namespace torch_dlpack_ext
