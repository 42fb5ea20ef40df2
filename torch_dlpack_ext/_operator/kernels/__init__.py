"""The kinds of kernel, and how each is called and checked."""
