"""From the user's model to a pure float graph, for every backend.

Names load on first use, because an integer file is imported without torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
