// A typed kernel that has its tensors' sizes checked, and does nothing.
#include <dlx/nanobind.h>

using namespace dlx;

NB_MODULE(noop_typed, module) {
  using Input = In<float, 'a', 'b', 'c'>;
  def(module, "noop", [](InOut<float, 'a', 'b', 'c'>, Input, Input) {}, "out"_a, "x"_a, "y"_a);
}
