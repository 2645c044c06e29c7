"""The schedules for GPUs. `choice` picks among them by the device's properties."""
