from .comparison import Tolerance
from .tester import Tester

__all__ = ["Tester", "Tolerance"]
