"""Other Vulkan runtimes. Each has `prepare(workload)`, which returns a call and its error."""
