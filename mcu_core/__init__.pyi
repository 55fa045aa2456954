from . import errors as errors
from .base.errors import McuError, McuWarning, ModelError
from .base.options import option
from .compiler.integer_backend import IntegerBackend
from .compiler.pipeline import Pipeline, compile
from .data.dataset import Dataset
from .debug.run import debug_build
from .evaluators.run import evaluate
from .evaluators.trial import Trial
from .frontend.detection import nms
from .model.artifacts import Artifact, Fallback
from .model.chips import Chip, Memory
from .model.memory_format import TensorSpec
from .model.stream import Stream
from .model.targets import Board, Target, Toolchain
from .quantizer.qat import prepare_qat
from .results.accuracy import AccuracyResult, AccuracyResults
from .results.compare import compare
from .results.comparisons import Metric, Steps, Tolerance, TopK
from .results.iteration import IterationResult
from .results.metrics import metrics
from .results.runs import RunResults
from .results.writer import ResultWriter
from .runtime.build import Build, load
from .runtime.execution import run_samples
from .stages.backend import Backend
from .stages.context import Context
from .stages.evaluator import Evaluation, Evaluator
from .stages.hooks import hookimpl
from .stages.importer import Importer, ImportRequest
from .stages.kernels import Kernel, KernelContext, KernelLibrary
from .stages.operator import Lowering, Operator, OperatorCase
from .stages.passes import Pass
from .stages.quantizer import Quantizer
from .stages.simulation import LayerProfile, Profile, Runner, Simulator, Tool

__all__ = [
    "AccuracyResult",
    "AccuracyResults",
    "Artifact",
    "Backend",
    "Board",
    "Build",
    "Chip",
    "Context",
    "Dataset",
    "Evaluation",
    "Evaluator",
    "Fallback",
    "ImportRequest",
    "Importer",
    "IntegerBackend",
    "IterationResult",
    "Kernel",
    "KernelContext",
    "KernelLibrary",
    "LayerProfile",
    "Lowering",
    "McuError",
    "McuWarning",
    "Memory",
    "Metric",
    "ModelError",
    "Operator",
    "OperatorCase",
    "Pass",
    "Pipeline",
    "Profile",
    "Quantizer",
    "ResultWriter",
    "RunResults",
    "Runner",
    "Simulator",
    "Steps",
    "Stream",
    "Target",
    "TensorSpec",
    "Tolerance",
    "Tool",
    "Toolchain",
    "TopK",
    "Trial",
    "compare",
    "compile",
    "debug_build",
    "evaluate",
    "hookimpl",
    "load",
    "metrics",
    "nms",
    "option",
    "prepare_qat",
    "run_samples",
]
