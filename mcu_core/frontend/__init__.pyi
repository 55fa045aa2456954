from .checking import check_prepared
from .preparation import prepare

__all__ = ["check_prepared", "prepare"]
