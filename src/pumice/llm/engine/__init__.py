"""Many texts at once: a paged KV cache, continuous batching, chunked prefill and shared prefixes."""
