"""Runs a package: its memory and threads, its adapters, and one native call for each step."""
