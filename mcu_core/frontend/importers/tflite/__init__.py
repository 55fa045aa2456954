"""The importer of .tflite files: to the integer graph if it can, and else to a float graph."""
