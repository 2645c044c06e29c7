"""Mixed precision. It knows no target."""
