"""Operators that run in PyTorch on the CPU."""
