"""Compiles a small Llama with the library's kernels into llama.pt2: export.py TOKEN...

It prints the logits that eager mode gives for those tokens, one in each line.
"""

import sys
from pathlib import Path

import llama_kernels
import torch
import transformers

sys.path.insert(0, str(Path(__file__).parent.parent / "operators"))
from llama import put_kernels_into


class Logits(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        config = transformers.LlamaConfig(
            vocab_size=50,
            num_hidden_layers=1,
            hidden_size=32,
            intermediate_size=64,
            num_attention_heads=4,
            initializer_range=0.3,
        )
        self.llama = transformers.LlamaForCausalLM(config)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.llama(tokens, use_cache=False).logits


torch.manual_seed(0)
model, tokens = Logits().eval(), torch.tensor([[int(word) for word in sys.argv[1:]]])
with torch.no_grad():
    original = model(tokens)
    put_kernels_into(model, llama_kernels)
    torch.testing.assert_close(logits := model(tokens), original, atol=1e-4, rtol=1e-4)
    exported = torch.export.export(model, (tokens,))
    torch._inductor.aoti_compile_and_package(exported, package_path="llama.pt2")
print(*logits.flatten().tolist(), sep="\n")
