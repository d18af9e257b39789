"""What the fixed-shape targets share: their tensor names and shapes, options, and runner."""
