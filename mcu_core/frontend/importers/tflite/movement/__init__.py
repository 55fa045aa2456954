"""Operators that only move values, for the integer graph, the float graph and constants alike."""

from mcu_core.frontend.importers.tflite.movement import images, lookups, shapes

rules = shapes.rules | lookups.rules | images.rules
