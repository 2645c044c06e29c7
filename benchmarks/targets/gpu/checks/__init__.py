"""Cases that check results and time nothing. Each takes a `Trial`."""
