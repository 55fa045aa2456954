"""The quantizer of models that are already quantized. It keeps their scales."""
