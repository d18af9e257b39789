"""Ollama's converter has its own dialect of GGUF, which is restated here as llama.cpp's."""
