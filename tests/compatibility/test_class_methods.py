"""`class_methods.json` records the released class methods, which `interface.json` leaves out."""

import json
from pathlib import Path

import pytest

from tests.support.interface import public_interface

RELEASED = json.loads(Path(__file__).with_name("class_methods.json").read_text())


@pytest.fixture(scope="module")
def parameters():
    return public_interface()["parameters"]


@pytest.mark.parametrize("name", RELEASED)
def test_released_calls_of_class_methods_still_bind(parameters, name):
    released, now = RELEASED[name], parameters[name]
    for before, after in zip(released, now[: len(released)], strict=True):
        assert after in (before, f"{before}=")
    assert all(added.endswith("=") for added in now[len(released) :])
