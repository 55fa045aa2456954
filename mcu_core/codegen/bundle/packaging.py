"""The files that make a bundle a library for each build system, and the link to a board."""

from collections.abc import Iterable

from mcu_core.codegen.bundle.rendering import render
from mcu_core.codegen.layout import BundleLayout
from mcu_core.model.artifacts import Artifact
from mcu_core.stages.kernels import KernelLibrary

LINK = "link"


def build_files(
    layout: BundleLayout, sources: Iterable[str], libraries: Iterable[KernelLibrary]
) -> dict[str, str]:
    paths, pack = sorted(sources), f"model_{layout.name}"
    fields = {kind: [path for path in paths if path.endswith(f".{kind}")] for kind in "cS"}
    kconfig = dict.fromkeys(line for library in libraries for line in library.kconfig)
    templates = {
        "CMakeLists.txt": "CMakeLists.txt",
        "zephyr/CMakeLists.txt": "zephyr.cmake",
        "zephyr/Kconfig": "Kconfig",
        "zephyr/module.yml": "module.yml",
        "library.properties": "library.properties",  # Arduino
        "library.json": "library.json",  # PlatformIO
        f"mcuflow.{pack}.pdsc": "pack.pdsc",  # CMSIS-Pack
    }
    return {
        path: render(template, layout.name, layout=layout, pack=pack, kconfig=kconfig, **fields)
        for path, template in templates.items()
    }


def link_artifact(name: str) -> Artifact:
    """The C through which the `board` simulator runs the model. It is no part of the bundle."""
    files = {f"link/{name}_link.{x}": render(f"link.{x}", name).encode() for x in "ch"}
    return Artifact(LINK, files)
