"""One module for each use case. Each returns a typed result and prints nothing."""
