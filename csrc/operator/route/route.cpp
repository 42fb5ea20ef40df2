#include "route.h"

namespace torch_dlpack_ext::op {
namespace {

Reader describe_lane(const Reader& spec, c10::BackendComponent backend,
                     const WatchedKernels& watched) {
  const char* device_type = backend == c10::BackendComponent::CPUBit ? "cpu" : "cuda";
  return spec.on(spec.keep(dlx::python::checked(
      PyObject_CallMethod(spec.get(), "lane", "sO", device_type, watched.describe().get()))));
}

}  // namespace

Rules::Rules(const Reader& description)
    : knows_autograd(description.flag("knows_autograd")),
      passes_gradients_through(description.flag("passes_gradients_through")),
      runs_below_autograd(description.flag("runs_below_autograd")),
      runs_without_grad_mode(description.flag("runs_without_grad_mode")),
      knows_versions(description.flag("knows_versions")),
      bumps_versions(description.flag("bumps_versions")),
      bumps_inference_tensors(description.flag("bumps_inference_tensors")),
      hides_inner_writes(description.flag("hides_inner_writes")) {}

Recorder::Recorder(const Reader& description)
    : apply(description.optional("apply")),
      record(description.object("record")),
      check_saved(description.object("check_saved")),
      state(description.object("state")),
      backward_key(description.object("backward_key")),
      setup_key(description.object("setup_key")) {}

bool Assumption::holds() const {
  if (PyDict_Check(container)) return PyDict_GetItem(container, key) == expected;
  return (PySet_GET_SIZE(container) != 0 && PySet_Contains(container, key) == 1) ==
         (expected == Py_True);
}

Lane::Lane(const c10::OperatorHandle& handle, c10::BackendComponent backend, const Reader& spec)
    : watched(handle, backend, spec),
      description(describe_lane(spec, backend, watched)),
      rules(spec.on(description.object("rules"))),
      is_boxed(description.flag("is_boxed")) {
  description.for_each("assumptions", [&](const Reader& each) {
    PyObject* container = each.object("container");
    if (!PyDict_Check(container) && !PySet_Check(container)) {
      dlx::fail(dlx::ErrorKind::kType, "an assumption is about a dict or a set");
    }
    assumptions.push_back({container, each.object("key"), each.object("expected")});
  });
  if (PyObject* found = description.optional("kernel")) kernel.emplace(spec.on(found));
  if (PyObject* found = description.optional("recorder")) recorder.emplace(spec.on(found));
}

Route::Route(const c10::OperatorHandle& handle, const Reader& spec)
    : is_alive(watch_deletion(handle)),
      handle(handle),
      schema(handle.schema()),
      signature(schema, spec.on(spec.object("signature"))),
      cpu(handle, c10::BackendComponent::CPUBit, spec),
      cuda(handle, c10::BackendComponent::CUDABit, spec),
      is_only_boxed(cpu.is_boxed && cuda.is_boxed),
      takes_numbers_as_tensors(spec.flag("takes_numbers_as_tensors")),
      renew(spec.object("renew")) {}

c10::OperatorHandle find_operator(const Reader& description) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(description.text("name"),
                                                        description.text("overload_name"));
}

}  // namespace torch_dlpack_ext::op
