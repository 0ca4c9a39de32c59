"""A seeded differential fuzzer: random programs through Pumice, against eager PyTorch on the CPU."""
