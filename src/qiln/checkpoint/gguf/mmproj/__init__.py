"""An mmproj file holds a GGUF model's vision tower. With it, the model is a multimodal one."""
