"""The `cortex-m` backend: the core's integer graph, as C with generated kernels."""

from mcu_core.compiler.integer_backend import IntegerBackend
from mcu_core.model.targets import Target


class CortexMBackend(IntegerBackend):
    name = "cortex-m"
    description = "Standalone C with kernels generated for each layer's shape"

    def supports(self, target: Target) -> bool:
        return target.default_backend == self.name
