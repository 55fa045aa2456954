"""What the backends that write an ExecuTorch program share."""
