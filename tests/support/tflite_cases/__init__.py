"""A random file for each TFLite operator. A case fills a `File`, and returns its outputs."""

from tests.support.tflite_cases import elementwise, layers, movement, state  # noqa: F401  They fill CASES.
from tests.support.tflite_cases.base import CASES, write_case
from tests.support.tflite_cases.networks import write_classifier, write_detector

__all__ = ["CASES", "write_case", "write_classifier", "write_detector"]
