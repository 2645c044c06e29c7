"""The command line: `staged`, or `python -m staged`."""
