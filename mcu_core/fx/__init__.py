"""Building and reading torch graphs."""
