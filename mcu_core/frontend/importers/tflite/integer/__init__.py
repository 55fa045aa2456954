"""Integer files, as an integer graph that gives the bytes of TFLite Micro."""
