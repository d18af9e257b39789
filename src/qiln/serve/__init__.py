"""An OpenAI-compatible HTTP server over one `LLM`. It needs the `serve` extra."""
