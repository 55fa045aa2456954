"""A converter for each supported ONNX operator, by family."""

from mcu_core.frontend.importers.onnx.call import Converter
from mcu_core.frontend.importers.onnx.operators import (
    classical,
    constants,
    control,
    elementwise,
    indexing,
    layers,
    movement,
    normalization,
    pooling,
    quantized,
    ranking,
    recurrent,
    reductions,
    resizing,
    spectra,
)

_FAMILIES = (
    *(classical, constants, control, elementwise, indexing, layers, movement, normalization),
    *(pooling, quantized, ranking, recurrent, reductions, resizing, spectra),
)
CONVERTERS: dict[str, Converter] = {
    name: converter for family in _FAMILIES for name, converter in family.converters.items()
}
