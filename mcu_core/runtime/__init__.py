"""Running builds on simulators."""
