"""From block ops to a package: calibrating, packing the weights, and writing the step programs."""
