"""Scalar functions with PyTorch's accuracy and edge cases."""
