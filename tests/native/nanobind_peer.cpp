// Takes any array as nanobind does, and gives it back as nanobind's own DLPack producer.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <vector>

namespace nb = nanobind;

NB_MODULE(nanobind_peer, module) {
  module.def("echo", [](const nb::ndarray<>& array) {
    const std::vector<size_t> shape(array.shape_ptr(), array.shape_ptr() + array.ndim());
    const nb::capsule owner(new nb::ndarray<>(array),
                            [](void* held) noexcept { delete static_cast<nb::ndarray<>*>(held); });
    return nb::ndarray<nb::array_api>(array.data(), array.ndim(), shape.data(), owner,
                                      array.stride_ptr(), array.dtype());
  });
}
