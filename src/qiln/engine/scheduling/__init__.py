"""Choosing each step's work."""
