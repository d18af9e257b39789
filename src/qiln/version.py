"""The release. It is part of every cache key, so an upgrade never serves an older one's work."""

VERSION = "0.3.0"
