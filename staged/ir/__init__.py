"""The graph IR: its types, tracing, meaning and printed form. It knows no target."""
