"""The public interface as plain data. Run this module to print it."""

import dataclasses
import inspect
import json

import typer

import mcu_core
import mcu_core.testing
from mcu_core.base.options import NoOptions, option_names
from mcu_core.cli import app
from mcu_core.runtime.session import Session
from mcu_core.stages import hooks
from mcu_core.stages.registry import registry


def _parameters(function):
    """Names in order. "=" marks one that may be left out."""
    parameters = inspect.signature(function).parameters.values()
    return [p.name + "=" * (p.default is not p.empty) for p in parameters]


def public_interface():
    names, parameters = {"hooks": [name for name in vars(hooks) if "mcu_" in name]}, {}
    public = {"runner": Session}
    for module in (mcu_core, mcu_core.testing):
        names[module.__name__] = list(module.__all__)
        public |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    for name, value in public.items():
        if inspect.isfunction(value):
            parameters[name] = _parameters(value)
        elif inspect.isclass(value):
            own = [base for base in value.__mro__ if base.__module__.startswith("mcu_core")]
            members = {key: item for base in reversed(own) for key, item in vars(base).items()}
            fields = option_names(value) if dataclasses.is_dataclass(value) else []
            names[name] = sorted(key for key in {*members, *fields} if not key.startswith("_"))
            for key in (*names[name], "__init__"):
                # Class methods and static methods wrap their functions.
                function = getattr(members.get(key), "__func__", members.get(key))
                if inspect.isfunction(function):
                    parameters[f"{name}.{key}"] = _parameters(function)
    for name, command in typer.main.get_command(app).commands.items():
        names[f"mcu {name}"] = [flag for p in command.params for flag in p.opts if flag[0] == "-"]
    for kind in ("targets", "backends", "simulators", "evaluators"):
        names[kind] = list(getattr(registry(), kind))
        for name, item in getattr(registry(), kind).items():
            if options := option_names(getattr(item, "Options", NoOptions)):
                names[f"options of {name}"] = options
    return {"names": names, "parameters": parameters}


if __name__ == "__main__":
    print(json.dumps(public_interface(), indent=1))
