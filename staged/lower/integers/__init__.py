"""Products of small integers: recognising them, and writing them on 32-bit words."""
