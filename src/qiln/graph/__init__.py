"""The block ops, and their ONNX form. Only the modules that need an ONNX library import one."""
