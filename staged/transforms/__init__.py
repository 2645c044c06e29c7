"""Transformations of functions, and structured control flow."""
