"""mcuflow: neural networks as fast, verified integer code for microcontrollers.

`__init__.pyi` lists the public interface. Its names load on first use, so importing is instant.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
