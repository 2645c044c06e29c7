"""Each elementwise op in terms of the loop IR, written once for every target."""
