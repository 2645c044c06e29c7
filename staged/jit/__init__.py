"""From a Python function to a call of loaded code: tracing, caching, loading and retrying."""
