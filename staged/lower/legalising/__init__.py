"""Rewrites loops so that they use only what a device has."""
