"""One module for each use case. The command line and `Fleet` both call these, and add nothing but presentation."""
