"""What is done with a compiled function besides calling it: report, calibrate, profile, export."""
