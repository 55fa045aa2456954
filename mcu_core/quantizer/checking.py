"""Compares a decomposed graph with the float graph that it came from."""

import numpy as np
from torch.fx import Interpreter, Node

from mcu_core.base.arrays import Array, Calibration
from mcu_core.base.errors import ModelError
from mcu_core.base.origin import read_origin
from mcu_core.frontend.checking import agree
from mcu_core.frontend.exporting import describe
from mcu_core.fx.builder import arguments_of, is_float, name_of
from mcu_core.fx.structure import variable_inputs
from mcu_core.quantizer.samples import calls_of
from mcu_core.stages.programs import FloatProgram, TorchProgram

_CHECKED_SAMPLES = 16


def _results(program: TorchProgram, samples: Calibration) -> list[Array]:
    step = program.start()
    return [np.stack(column) for column in zip(*map(step, samples), strict=True)]


def check_decomposed(program: FloatProgram, decomposed: FloatProgram, samples: Calibration) -> None:
    """Stops if decomposition changed a result."""
    results = [_results(each, samples[:_CHECKED_SAMPLES]) for each in (program, decomposed)]
    has_ties = any(map(_rounds_a_quotient, program.module.graph.nodes))
    outputs = zip(program.signature.outputs, *results, strict=False)
    for index, (spec, wanted, rewritten) in enumerate(outputs):
        is_close = np.isfinite(rewritten).all() if has_ties else agree(rewritten, wanted)
        if not np.isfinite(wanted).all() or not is_close:
            blame = _first_to_overflow(program, samples[:_CHECKED_SAMPLES], index)
            raise ModelError(
                f"The output '{spec.name}' cannot be computed in integers: it depends on "
                f"infinite, undefined or extreme values.{blame} Mask values only before a softmax, "
                "and keep divisors and the arguments of logarithms away from zero."
            )


def _rounds_a_quotient(node: Node) -> bool:
    """Where one float tensor is a multiple of the other, the last bit decides a whole step.

    The accuracy check of the finished build says if that matters.
    """
    name = name_of(node)
    is_rounded = name == "floor_divide" or (name == "div" and any(arguments_of(node)[2:]))
    return is_rounded and is_float(node) and len(variable_inputs(node)) > 1


def _first_to_overflow(program: FloatProgram, samples: Calibration, output: int) -> str:
    """A sentence that names the operator from which an output's infinity or NaN comes, if any."""
    run = Interpreter(program.module, garbage_collect_values=False)

    def is_infinite(node: Node) -> bool:
        return bool(name_of(node)) and is_float(node) and not run.env[node].isfinite().all()

    node = arguments_of(program.module.graph.output_node())[0][output]
    for arguments in calls_of(program, samples):
        run.run(*arguments)
        if is_infinite(node):
            while source := next(filter(is_infinite, node.all_input_nodes), None):
                node = source
            return f" '{name_of(node)}' ({describe(read_origin(node.meta))}) gives infinity or NaN."
    return ""
