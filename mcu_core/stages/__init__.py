"""The interfaces that plugins implement, their hooks, and the registry."""
