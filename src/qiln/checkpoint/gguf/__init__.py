"""GGUF files, read as the Hugging Face checkpoint that llama.cpp's converter made them from."""
