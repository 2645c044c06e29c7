"""One record per primitive, in a file per kind."""
