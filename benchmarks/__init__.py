"""Benchmarks. Each times ours and its peer in turns, in one process."""
