"""The Quantize stage: decompose, calibrate, choose grids and weights, and write the graph."""

from collections.abc import Mapping
from dataclasses import replace

from torch.fx import Node

from mcu_core.base.arrays import Calibration
from mcu_core.base.errors import AccuracyError, DataError, McuError
from mcu_core.frontend.decompose import decompose
from mcu_core.frontend.eager import isolated
from mcu_core.frontend.float_indices import with_exact_indices
from mcu_core.fx.builder import name_of
from mcu_core.fx.structure import Structure
from mcu_core.ir.grids import Range
from mcu_core.model.signature import Signature
from mcu_core.quantizer import four_bits, reporting
from mcu_core.quantizer.batching import BatchedGraph, Run
from mcu_core.quantizer.calibration import check_calibration, learned_ranges, measure_ranges
from mcu_core.quantizer.checking import check_decomposed
from mcu_core.quantizer.draft import Draft
from mcu_core.quantizer.features import with_even_features
from mcu_core.quantizer.finishing import finish
from mcu_core.quantizer.layers import weighted_layers
from mcu_core.quantizer.naming import Names
from mcu_core.quantizer.narrowing import narrowed_to_fit
from mcu_core.quantizer.natural_limits import natural_limits
from mcu_core.quantizer.number_types import SPECTRA, prefers_wide, samples_of_transforms
from mcu_core.quantizer.options import QuantizeOptions
from mcu_core.quantizer.output_ranges import stretched_ranges, with_ranges
from mcu_core.quantizer.planning import Choices, Plan, Planner
from mcu_core.quantizer.samples import Picker, sound_inputs, values_per_call
from mcu_core.quantizer.search import FINE, all_wide
from mcu_core.quantizer.tuning import Tuner
from mcu_core.stages.context import Context
from mcu_core.stages.programs import FloatProgram, QuantizedProgram

# Each trial runs about this many stored values, within these numbers of calls.
_TRIAL_VALUES = 1 << 23
_FEWEST_CALLS, _MOST_CALLS, _MOST_CALLS_WITH_STATE = 12, 256, 512


def quantize_program(
    program: FloatProgram, calibration: Calibration, context: Context
) -> QuantizedProgram:
    with isolated():
        basic = program
        if not program.learned_ranges:
            basic = decompose(with_exact_indices(program, calibration))
        plain = _Quantization(basic, calibration, context)
        plain.tune(program)
        return (_rescued(plain) or plain).finish()


def _rescued(plain: "_Quantization") -> "_Quantization | None":
    """An inaccurate model with its inputs' features set apart, if that does it much good."""
    if plain.distance <= FINE or plain.options.activations == "int8":
        return None
    sounds = sound_inputs(plain.structure, len(plain.program.states))
    if (even := with_even_features(plain.program, plain.calibration, sounds)) is None:
        return None
    try:
        other = _Quantization(even, plain.calibration, plain.context)
        other.tune()
    except McuError:  # as when the option `precision` names a tensor that is now gone
        return None
    if other.distance > plain.distance / 2:
        return None
    other.note("a scale for each input feature", plain.distance)
    return other


class _Quantization:
    """Of a program in basic operators. Call `tune`, and then `finish`."""

    def __init__(self, program: FloatProgram, calibration: Calibration, context: Context) -> None:
        self.program = program
        self.calibration, self.context = calibration, context
        self.options: QuantizeOptions = context.options
        self.structure = Structure(program.module.graph)
        self.names = Names(program, self.structure)
        self.fixed = self.names.matching(self.options.precision_by_pattern())
        self.stretched: Mapping[Node, Range] = {}
        self.distance = 0.0  # from float, once tuned
        self._tuner: Tuner | None = None

    def tune(self, original: FloatProgram | None = None) -> None:
        """Stops if the program does not compute what `original` does."""
        program, graph, learned = self.program, self.structure.graph, self.program.learned_ranges
        self._four_bit = optional, fixed = self._four_bit_layers()
        if not learned:
            check_calibration(program, self.calibration, self.context)
        elif (optional or fixed) and not self.calibration:
            raise DataError("4-bit weights are fitted to calibration data. Pass about 100 samples.")
        picker = self._picker(bool(optional or fixed))
        exact = Run(BatchedGraph(graph))
        planner = self._planner(exact, picker)
        if original is not None:
            check_decomposed(original, program, self.calibration)
        draft = Draft(exact, planner, self._first_choices(planner), self._per_tensor_layers())
        self._untuned = draft = draft.with_nearest_weights()
        # Training has fitted the weights to plain rounding, and the model to int8.
        if not learned or optional or fixed:
            fitting, judging = picker.sets()
            # Sound arrives at any level, however loud the calibration data happens to be.
            judging = judging.partly_quieter(sound_inputs(self.structure, len(program.states)))
            self._tuner = Tuner(draft, (fitting, judging), self._planner, self.context)
            if not learned:
                self._tuner.improve()
                self.distance = self._tuner.distance

    def note(self, method: str, before: float) -> None:
        assert self._tuner is not None
        draft = self._tuner.draft
        notes = {method: f"from {before:.1%} to {self.distance:.1%}", **draft.notes}
        self._tuner.draft = replace(draft, notes=notes)

    def finish(self) -> QuantizedProgram:
        draft, diagnostics = self._untuned, self.context.diagnostics
        if tuner := self._tuner:
            tuner.pack(*self._four_bit)
            self._fit_ram(tuner)
            if tuner.distance > FINE and not self.program.states:  # first calls stand out
                statistics = draft.planner.statistics
                reporting.warn_of_stretched_ranges(statistics, self.names, diagnostics)
            draft = tuner.draft
        reporting.record(draft, self.names, diagnostics)
        return self._written(draft)

    def _written(self, draft: Draft) -> QuantizedProgram:
        changed = draft.planner.clipped(draft.plan).union(draft.changed)
        graph, constants = self.structure.graph, draft.exact.constants
        module = finish(graph, constants, draft.plan, draft.weights, changed)
        return QuantizedProgram(module, self._signature(draft.plan), self.program.states)

    def _fit_ram(self, tuner: Tuner) -> None:
        ram_error, draft = self.context.ram_error, tuner.draft
        if ram_error is None or self.options.activations != "auto":
            return
        required = self._required_choices(draft.planner)
        narrower = narrowed_to_fit(draft, required, lambda each: ram_error(self._written(each)))
        if narrower is draft or not (loss := tuner.settle_for(narrower)):
            return
        problem = (
            "To fit the RAM, tensors that need int16 stay in int8. That takes the outputs' "
            f"distance from float {loss}. Allow more RAM, or check the build with `mcu evaluate`."
        )
        if self.context.compile_options.strict:
            raise AccuracyError(problem)
        self.context.diagnostics.warn(problem)

    def _picker(self, four_bit: bool) -> Picker:
        states = len(self.program.states)
        affordable = _TRIAL_VALUES * (2 if four_bit else 1) // values_per_call(self.structure)
        calls = min(
            max(affordable, _FEWEST_CALLS), _MOST_CALLS_WITH_STATE if states else _MOST_CALLS
        )
        return Picker(len(self.calibration), calls, states)

    def _planner(self, exact: Run, picker: Picker | None = None) -> Planner:
        program, structure = self.program, self.structure
        if self.calibration:
            statistics = measure_ranges(
                program, structure, exact, self.calibration, self.context, picker
            )
        if program.learned_ranges:
            statistics = learned_ranges(program, structure)
        wanted = self.options.range_by_output()
        automatic = self.options.activations != "int8"
        self.stretched = stretched_ranges(
            structure, statistics, self.names.outputs, wanted, automatic
        )
        statistics = with_ranges(statistics, self.stretched)
        return Planner(structure, statistics, len(program.states), bool(program.learned_ranges))

    def _required_choices(self, planner: Planner) -> Choices:
        """What is int16 whatever the option `activations` says."""
        structure = self.structure
        wide = [node for node, precision in self.fixed.items() if precision == "int16"]
        narrow = [x for x in self.fixed if x not in wide and not structure.moves(x)]
        choices = Choices(narrow=frozenset(narrow)).widening(
            planner.cheaply_widened(planner.feedback), "a state adds up its roundings"
        )
        read = [source for node in wide for source in structure.sources(node)]
        choices = replace(choices, insisted=frozenset(wide))
        return choices.widening(wide + read, "the option precision", wide)

    def _first_choices(self, planner: Planner) -> Choices:
        """What is int16 before any run of the model."""
        structure, activations = self.structure, self.options.activations
        choices = self._required_choices(planner)
        if activations == "int8":
            return choices
        if activations == "int16":
            choices = all_wide(planner, choices, "the option activations")
        delicate = [
            source
            for source, readers in structure.readers.items()
            if any(prefers_wide(structure, reader) for reader in readers)
        ]
        delicate += [x for x in structure.stored if structure.kind(x) in SPECTRA]
        delicate += samples_of_transforms(structure)
        choices = replace(choices, roomy=frozenset(delicate))
        choices = choices.widening(delicate, "its operator needs a wide range")
        stretched = [x for x, values in self.stretched.items() if _much_wider(values, planner, x)]
        choices = choices.widening(stretched, "room for values beyond calibration")
        return choices.widening(planner.too_coarse(), "int8 would spoil the next result")

    def _per_tensor_layers(self) -> list[Node]:
        layers, options = weighted_layers(self.structure.graph), self.options
        if options.weights == "per-tensor":
            return layers
        if options.weights == "per-channel" or options.per_channel_linear:
            return []
        return [layer for layer in layers if name_of(layer) == "linear"]

    def _four_bit_layers(self) -> tuple[list[Node], list[Node]]:
        """Those that get 4 bits unless they are sensitive, and those that the user has fixed."""
        by_layer = {self.structure.producer(node): kind for node, kind in self.fixed.items()}
        asked = [layer for layer, precision in by_layer.items() if precision == "int4"]
        fixed = list(filter(four_bits.can_be_packed, asked))
        if asked and not fixed:
            raise McuError(
                "The option precision gives int4 to no layer that can have it. Only linear layers "
                "and convolutions can, and not depthwise or transposed ones."
            )
        large = (
            four_bits.large_layers(self.structure.graph) if self.options.weight_bits == 4 else []
        )
        optional = [layer for layer in large if layer not in by_layer]
        if (optional or fixed) and self.options.weights == "per-tensor":
            raise McuError(
                "4-bit weights need a scale for each channel. Leave out weights=per-tensor."
            )
        return optional, fixed

    def _signature(self, plan: Plan) -> Signature:
        """Notes at which ends of its grid an output may have been cut off."""
        signature, outputs = self.program.signature, []
        for spec, node in zip(signature.outputs, self.names.outputs.values(), strict=True):
            if node in plan.grids:
                held = plan.grid_read(self.structure.graph.output_node(), node).range
                limits, slack = natural_limits(self.structure, node), 0.01 * held.span
                spec = replace(
                    spec, clips=(limits.low < held.low - slack, limits.high > held.high + slack)
                )
            outputs.append(spec)
        return replace(signature, outputs=tuple(outputs))


def _much_wider(values: Range, planner: Planner, node: Node) -> bool:
    seen = planner.statistics[node].sample
    return values.span > 3 * Range(float(seen.min()), float(seen.max())).span
