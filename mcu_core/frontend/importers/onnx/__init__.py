"""ONNX files as float graphs. Only `plugin` is imported before such a file is compiled."""
