"""Running a compiled package."""
