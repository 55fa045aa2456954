"""The conformance kit: a `Tester`, shared cases, kernel tests and a pytest plugin.

Names load on first use, because pytest imports this package wherever mcuflow is installed.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
