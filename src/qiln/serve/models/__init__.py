"""Which models a server offers, and their loading and unloading."""
