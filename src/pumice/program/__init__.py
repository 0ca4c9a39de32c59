"""What users touch: compiling, calling, and tensors on the device."""
