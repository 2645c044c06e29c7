"""The command line: `python -m staged`."""
