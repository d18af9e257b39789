"""Sound, from a file to the inputs of a graph."""
