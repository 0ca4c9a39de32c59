"""Kernel templates. Each reads through loaders and writes through a storer, and so fuses with anything."""
