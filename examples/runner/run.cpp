// Runs a Llama that AOTInductor has compiled, with no Python: run KERNELS PACKAGE TOKEN...
// It prints the logits, one in each line.
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <dlx/libtorch.h>

#include <cstdint>
#include <exception>
#include <iostream>
#include <string>
#include <vector>

static at::Tensor logits_of(const char* kernels, const char* package, const at::Tensor& tokens) {
  dlx::libtorch::load_operators("llama_kernels", kernels);
  torch::inductor::AOTIModelPackageLoader model(package);
  return model.run({tokens})[0];
}

int main(int count, char** words) {
  if (count < 4) {
    std::cerr << "usage: run KERNELS PACKAGE TOKEN...\n";
    return 2;
  }
  try {
    std::vector<int64_t> tokens;
    for (int at = 3; at < count; ++at) tokens.push_back(std::stoll(words[at]));
    const at::Tensor logits =
        logits_of(words[1], words[2], at::tensor(tokens).unsqueeze(0)).flatten();
    for (int64_t at = 0; at < logits.numel(); ++at) std::cout << logits[at].item<float>() << '\n';
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
