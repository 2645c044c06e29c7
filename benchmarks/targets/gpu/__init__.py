"""What `scripts/gpu` runs: checks and timings on one Vulkan device, written up as one report.

It runs on machines that are offline and have little installed, so it imports only NumPy, optree
and staged's public interface.
"""
