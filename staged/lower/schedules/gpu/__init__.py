"""Vulkan's own schedules. `choice` picks among them by the device's properties."""
