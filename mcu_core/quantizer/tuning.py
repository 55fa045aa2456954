"""Improves a draft by trial: each method is kept only if it brings the outputs nearer to float."""

from collections.abc import Callable, Collection
from dataclasses import replace

from torch.fx import Node

from mcu_core.quantizer import four_bits
from mcu_core.quantizer.batching import Run
from mcu_core.quantizer.draft import Draft
from mcu_core.quantizer.equalising import equalise
from mcu_core.quantizer.judging import Judge
from mcu_core.quantizer.layers import parameters_of, weighted_layers
from mcu_core.quantizer.planning import Planner
from mcu_core.quantizer.refining import Refiner
from mcu_core.quantizer.samples import Stretches, batch_size
from mcu_core.quantizer.search import FINE, all_wide, cheap_only, widen_where_it_pays
from mcu_core.stages.context import Context

# Distances from float. A model is fine in int8 if the lenient judge finds at most `FINE`, and
# the strict one at most `_RUINED`. Below `_PERFECT`, it has nothing to gain from better weights.
_RUINED, _PERFECT = 0.5, 0.005
# int16 in a model that is fine must bring the distance of some part down to this share.
_MUCH_BETTER = 0.6
# Less int16 harms a part of the outputs if it multiplies its distance by this.
_MUCH_WORSE = 1.25
# A method must bring the distance down to this share, which chance alone seldom does.
_BETTER = 0.98
# A linear layer gains from a scale for each row if its typical row is this much below its largest.
_UNEVEN_ROWS = 1.25
_TASK, _STAGES = "Choosing precision", 4


class Tuner:
    """`replan` calibrates a float model with other weights."""

    def __init__(
        self,
        draft: Draft,
        samples: tuple[Stretches, Stretches],
        replan: Callable[[Run], Planner],
        context: Context,
    ) -> None:
        self._fitting, self._replan, self._context = samples[0], replan, context
        self._options = context.options
        self._judge = Judge(draft.exact, samples[1], batch_size(draft.planner.structure))
        self.draft, self.distance = draft, self._distance(draft)

    def improve(self) -> None:
        """What is free at run time goes first. The rest is only for models that need it."""
        plain, plain_distance = self.draft, self.distance
        self._progress(0)
        self._try_refinement()
        self._progress(1)
        if self._judge_that_objects() and self._options.weights != "per-tensor":
            refined, refined_distance = self.draft, self.distance
            self.draft, self.distance = plain, plain_distance
            if self._try_per_channel() | self._try_equalisation():
                self._try_refinement()
            if self.distance >= refined_distance:
                self.draft, self.distance = refined, refined_distance
        self._progress(2)
        if self._options.activations == "auto":
            if judge := self._judge_that_objects():
                self._widen(judge)
            self._progress(3)
            if self.distance > FINE and judge is not self._judge:
                self._widen_cheaply()
        self._progress(_STAGES)

    def _judge_that_objects(self) -> Judge | None:
        if self.distance > _RUINED:
            return self._judge
        lenient = self._judge.lenient()
        if self.distance > FINE and self.draft.distance(lenient) > FINE:
            return lenient
        return None

    def _progress(self, stage: int) -> None:
        self._context.diagnostics.progress(_TASK, stage, _STAGES)

    def _distance(self, draft: Draft) -> float:
        return draft.distance(self._judge)

    def _keep_if_better(self, method: str, candidate: Draft) -> bool:
        distance = self._distance(candidate)
        is_better = distance <= _BETTER * self.distance
        if is_better:
            self._keep(method, candidate, distance)
        return is_better

    def _keep(self, method: str, candidate: Draft, distance: float) -> None:
        note = candidate.notes.get(method, f"from {self.distance:.1%} to {distance:.1%}")
        self.draft = replace(candidate, notes={**candidate.notes, method: note})
        self.distance = distance

    def _with_even_rows(self, draft: Draft) -> Draft:
        """Only the linear layers whose rows are alike keep one weight scale."""
        even = []
        for layer in draft.per_tensor:
            peaks = draft.exact.constants[parameters_of(layer)[0][0]].abs().amax(1)
            if peaks.max() <= _UNEVEN_ROWS * peaks.median():
                even.append(layer)
        return replace(draft, per_tensor=even).with_nearest_weights()

    def _try_per_channel(self) -> bool:
        candidate = self._with_even_rows(self.draft)
        differs = len(candidate.per_tensor) < len(self.draft.per_tensor)
        return differs and self._keep_if_better("linear scales per channel", candidate)

    def _try_equalisation(self) -> bool:
        draft = self.draft
        found = equalise(draft.planner.structure, draft.exact, self._fitting.as_one_batch())
        if not found.constants:
            return False
        exact = Run(draft.exact.graph, draft.exact.constants | found.constants)
        per_tensor = [layer for layer in draft.per_tensor if layer not in found.layers]
        candidate = replace(
            draft,
            exact=exact,
            planner=self._replan(exact),
            per_tensor=per_tensor,
            changed=found.changed,
        )
        return self._keep_if_better("channel equalisation", candidate.with_nearest_weights())

    def _try_refinement(self) -> None:
        if self.distance <= _PERFECT or not weighted_layers(self.draft.exact.graph.graph):
            return
        draft, nearest = self.draft, self.draft.with_nearest_weights().weights
        refiner = Refiner(draft.exact, self._fitting)
        for method, compensate in (
            ("compensated rounding and bias correction", True),
            ("bias correction", False),
        ):
            weights = refiner.refined(draft.plan, nearest, compensate)
            if self._keep_if_better(method, draft.with_weights(weights)):
                return

    def _widen(self, judge: Judge) -> None:
        """The weights are first fitted with int16 everywhere, so that no noise hides their own."""
        narrow, narrow_distance = self.draft, self.distance
        self._adopt(replace(narrow, choices=all_wide(narrow.planner, narrow.choices, "")))
        if self._options.weights != "per-tensor":
            self._try_per_channel()
        self._try_refinement()
        wide = replace(self.draft, choices=narrow.choices)
        self._adopt(replace(wide, choices=widen_where_it_pays(wide, judge)))
        self._try_refinement()
        candidate, distance = self.draft, self.distance
        self.draft, self.distance = narrow, narrow_distance
        if distance < _BETTER * narrow_distance:
            self._keep("int16", candidate, distance)

    def _widen_cheaply(self) -> None:
        """Saves what varies little around a fixed pattern, as boxes do around their anchors."""
        draft = self.draft
        limited = replace(draft, choices=cheap_only(draft.planner, draft.choices))
        best = replace(draft, choices=all_wide(draft.planner, limited.choices, ""))
        before, after = (each.distances(self._judge) for each in (draft, best))
        if any(old > max(FINE, new / _MUCH_BETTER) for old, new in zip(before, after, strict=True)):
            self._adopt(replace(draft, choices=widen_where_it_pays(limited, self._judge)))

    def _adopt(self, draft: Draft) -> None:
        self.draft, self.distance = draft, self._distance(draft)

    def pack(self, optional: Collection[Node], fixed: Collection[Node]) -> None:
        """Gives 4 bits to the `fixed` layers, and to the `optional` ones that tolerate it."""
        draft, layers = self.draft, [*optional, *fixed]
        if not layers:
            return
        nearest = draft.with_nearest_weights().weights
        # Nothing is left to keep or drop, so the judged samples can be fitted to as well.
        refiner = Refiner(draft.exact, self._fitting.joined(self._judge.samples))
        weights = refiner.refined(draft.plan, nearest, True, layers)
        costs = four_bits.costs_of_layers(
            draft.exact, draft.planner, draft.plan, self._judge.lenient(), weights, layers
        )
        chosen = [*four_bits.tolerant_layers({layer: costs[layer] for layer in optional}), *fixed]
        if not chosen:
            weights = draft.weights
        elif len(chosen) < len(layers):
            weights = refiner.refined(draft.plan, nearest, True, chosen)
        self.draft = replace(draft.with_weights(weights), four_bit_costs=costs)

    def settle_for(self, narrower: Draft) -> str | None:
        """Takes a draft with less int16. Says what that costs, if the outputs suffer."""
        pairs = zip(self.draft.distances(self._judge), narrower.distances(self._judge), strict=True)
        harmed = [(new, old) for old, new in pairs if new > max(FINE, _MUCH_WORSE * old)]
        self.distance = self._distance(self.draft)
        self._keep("less int16, to fit the RAM", narrower, self._distance(narrower))
        return "from {1:.0%} to {0:.0%}".format(*max(harmed)) if harmed else None
