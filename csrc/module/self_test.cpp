// Shows, before the table is attached, that this library and the running torch agree on layouts.
#include "functions.h"

#include <cstdint>

#include <dlx/python/guard.h>

#include "../torch/describe.h"
#include "../torch/import.h"
#include "../torch/table.h"

namespace torch_dlpack_ext::binding {
namespace {

void expect(bool holds, const char* what) {
  if (!holds) dlx::fail(dlx::ErrorKind::kRuntime, "self-test: torch disagrees about ", what);
}

// Modes may have been entered before the import; they must not see the test.
class NoTorchFunction {
 public:
  NoTorchFunction() { State::set_disabled_state(at::impl::ALL_DISABLED); }
  NoTorchFunction(const NoTorchFunction&) = delete;
  NoTorchFunction& operator=(const NoTorchFunction&) = delete;
  ~NoTorchFunction() { State::set_disabled_state(before_); }

 private:
  using State = at::impl::PythonTorchFunctionTLS;
  at::impl::TorchFunctionDisabledState before_ = State::get_disabled_state();
};

void run_self_test() {
  using dlx::python::checked;
  const NoTorchFunction unseen;
  int64_t shape[] = {2, 3};
  const dlx::Tensor memory =
      table().allocate({nullptr, dlx::kCpu, 2, dlx::dtype_of<float>, shape, nullptr, 0});
  const at::Tensor tensor = alias(memory.valid_view());
  const dlx::python::Ref object = to_python(tensor);
  // Compared before anything is read through it.
  expect(is_tensor(object.get()) && unwrap(object.get()).is_same(tensor), "the Python object");

  const auto ask = [&](const char* method) {
    return PyLong_AsVoidPtr(checked(PyObject_CallMethod(object.get(), method, nullptr)).get());
  };
  const dlx::Tensor exported = table().export_no_sync(object.get());
  const dlx::View view = exported.view();
  expect(ask("data_ptr") == memory.view().raw().data && ask("data_ptr") == view.raw().data, "data");
  expect(reinterpret_cast<intptr_t>(ask("numel")) == view.element_count(), "the shape");
  expect(view.stride(0) == 3 && dlx::same(view.dtype(), dlx::dtype_of<float>), "strides or dtype");
}

}  // namespace

PyObject* self_test(PyObject* /*self*/, PyObject* /*unused*/) {
  return dlx::python::guard([] {
    run_self_test();
    return dlx::python::Ref::share(Py_None);
  });
}

}  // namespace torch_dlpack_ext::binding
