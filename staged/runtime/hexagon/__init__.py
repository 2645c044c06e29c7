"""Runs Hexagon machine code under QEMU."""
