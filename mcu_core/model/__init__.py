"""What a compiled model is, as plain data: its tensors, target and artifacts."""
