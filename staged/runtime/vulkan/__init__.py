"""Runs SPIR-V through the system's Vulkan loader. Nothing is loaded until it is needed."""
