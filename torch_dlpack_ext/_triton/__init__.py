"""accelerate("triton"). With csrc/triton, this folder holds all that we know of Triton."""
