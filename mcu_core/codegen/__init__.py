"""From the integer graph to a C bundle.

`selection` and `fusion` choose kernels, with `portable` as the last resort. `plan` gives every
tensor its place in memory, and `bundle` writes the files.
"""
