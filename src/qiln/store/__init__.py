"""Exports and packages on disk: cache keys, locks, atomic publishing and manifests."""
