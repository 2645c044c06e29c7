"""One record per primitive, in a file per kind, and what `staged.numpy` and `staged.nn` share."""
