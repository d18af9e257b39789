"""Measures a model's speed and accuracy on this machine, for `qiln bench` and `qiln check`."""
