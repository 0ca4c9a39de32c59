"""Places a graph's partitions on devices, runs them, and frees their memory."""
