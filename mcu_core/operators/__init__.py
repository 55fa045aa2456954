"""The built-in operators. Each module here lists some in `OPERATORS`."""
