"""The built-in importers. Each loads its libraries only once it has accepted a model."""
