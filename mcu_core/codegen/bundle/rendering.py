"""Fills the bundle's templates."""

from functools import cache
from typing import Any

import jinja2


@cache
def _templates() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


def render(template: str, name: str, **fields: Any) -> str:
    """`name` is the model's."""
    return (
        _templates().get_template(f"{template}.j2").render(name=name, NAME=name.upper(), **fields)
    )
