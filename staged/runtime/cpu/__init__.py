"""Runs machine code on this processor."""
