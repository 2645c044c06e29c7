"""Users' nested containers of arrays: taking them apart, and freezing them."""
