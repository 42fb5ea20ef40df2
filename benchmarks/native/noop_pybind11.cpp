#include <torch/csrc/utils/pybind.h>

PYBIND11_MODULE(noop_pybind11, module) {
  module.def("noop", [](const at::Tensor&, const at::Tensor&, const at::Tensor&) {});
}
