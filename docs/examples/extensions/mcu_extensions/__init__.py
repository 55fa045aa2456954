"""An importer, a quantizer, a pass and an operator for mcuflow, each in one file."""
