"""From graphs of ATen operators to the IR."""
