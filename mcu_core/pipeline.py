"""The path that saved reproducers import `build_graph` from."""

from mcu_core.compiler.pipeline import Pipeline, build_graph, compile

__all__ = ["Pipeline", "build_graph", "compile"]
