from .comparison import StageTolerance, Tolerance
from .tester import Tester

__all__ = ["StageTolerance", "Tester", "Tolerance"]
