"""Kernel algorithms. Each reads through loaders and writes through a storer, so it fuses with anything."""
