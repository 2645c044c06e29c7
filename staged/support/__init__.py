"""Plumbing that knows nothing of graphs: files, locks, processes, the host and the disk cache."""
