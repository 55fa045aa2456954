"""Registers the built-in operators, as any plugin would."""

import importlib
import pkgutil

from mcu_core import operators
from mcu_core.stages.hooks import hookimpl
from mcu_core.stages.operator import Operator


@hookimpl
def mcu_operators() -> list[Operator]:
    found = pkgutil.iter_modules(operators.__path__, f"{operators.__name__}.")
    modules = (importlib.import_module(module.name) for module in found)
    return [operator for module in modules for operator in getattr(module, "OPERATORS", ())]
