"""Passes on the integer graph that every backend shares. Each has a file of its own."""
