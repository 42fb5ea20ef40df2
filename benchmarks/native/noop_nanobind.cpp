#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

NB_MODULE(noop_nanobind, module) {
  using Array = const nanobind::ndarray<>&;
  module.def("noop", [](Array, Array, Array) {});
}
