"""Everything that imports torch. Nothing is imported here, so that a saved program runs without PyTorch."""
