"""What differs between targets: the choice of schedules, the limits, and the emitter."""
