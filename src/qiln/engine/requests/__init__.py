"""A request, from its checks to its result."""
