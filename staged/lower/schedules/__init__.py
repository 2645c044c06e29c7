"""Schedules: Python functions that write a kernel's loops."""
