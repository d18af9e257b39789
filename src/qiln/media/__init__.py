"""Pictures, from bytes to the arrays that a vision graph takes. Pillow is imported on first use."""
