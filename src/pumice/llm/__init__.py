"""Language models: a KV cache, sampling and the loop that generates."""
