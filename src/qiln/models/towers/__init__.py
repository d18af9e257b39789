"""Vision towers as data: a translator for each family, which `wrappers.py` names."""
