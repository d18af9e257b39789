"""What sequences hold of the runner's memory, and the prefix cache."""
