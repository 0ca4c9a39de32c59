"""OpenAI's API over the engine. It needs the `serve` extra."""
