"""Image files as model inputs."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image, ImageOps

from mcu_core.base.arrays import Array
from mcu_core.base.errors import DataError
from mcu_core.data.fitting import row_shape
from mcu_core.model.memory_format import TensorSpec

Preset = Literal["unit", "raw", "imagenet"]
SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
DESCRIPTIONS = {
    "unit": "scaled to 0..1",
    "raw": "left as 0..255",
    "imagenet": "resized, cropped and normalised as for ImageNet",
}
_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)
_IMAGENET_CROP = 224 / 256


def default_preset(spec: TensorSpec) -> Preset:
    """What the input's type, or else its calibrated range, says about pixel values."""
    if np.dtype(spec.dtype).kind != "f":
        return "raw"
    low, high = spec.value_range or (0, 1)
    if low < -0.05 * high:
        raise DataError(
            f"The input '{spec.name}' was calibrated on {low:.3g}..{high:.3g}, so it takes "
            "normalised images. Pass --preprocess imagenet, or give preprocessed arrays."
        )
    return "raw" if high > 16 else "unit"


def open_image(path: Path) -> Image.Image:
    """The image upright, in 8-bit grey or RGB. Alpha is dropped."""
    try:
        with Image.open(path) as file:
            image = ImageOps.exif_transpose(file)
            if image.mode == "F":
                raise ValueError("its pixels are floats")
            if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
                return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            grey = image.mode in ("1", "L", "LA")
            return image.convert("L") if grey else image.convert("RGBA").convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(f"Cannot read the image {path}: {error}. Remove or replace it.") from None


@dataclass(frozen=True)
class ImageReader:
    height: int
    width: int
    channels: int
    channels_first: bool
    preset: Preset

    @classmethod
    def for_input(cls, spec: TensorSpec, preset: Preset) -> "ImageReader":
        row = row_shape(spec)
        if len(row) == 2:
            row = (1, *row)
        if len(row) != 3 or not {row[0], row[2]} & {1, 3}:
            raise DataError(
                f"The input '{spec.name}' of shape {spec.shape} is not a grey or RGB image. "
                "Give arrays instead of images."
            )
        first = row[0] in (1, 3)
        channels, height, width = row if first else (row[2], row[0], row[1])
        if preset == "imagenet" and (channels != 3 or np.dtype(spec.dtype).kind != "f"):
            raise DataError("The imagenet preset needs a float RGB input. Use unit or raw.")
        return cls(height, width, channels, first, preset)

    def read(self, path: Path) -> Array:
        image = open_image(path).convert("RGB" if self.channels == 3 else "L")
        if self.preset == "imagenet":
            image = self._centre_crop(image)
        else:
            image = image.resize((self.width, self.height), Image.Resampling.BILINEAR)
        pixels = np.asarray(image, np.float32).reshape(self.height, self.width, self.channels)
        if self.preset != "raw":
            pixels = pixels / np.float32(255)
        if self.preset == "imagenet":
            pixels = (pixels - _IMAGENET_MEAN) / _IMAGENET_STD
        return pixels.transpose(2, 0, 1) if self.channels_first else pixels

    def _centre_crop(self, image: Image.Image) -> Image.Image:
        """For a 224x224 input: the shorter side to 256, then the middle."""
        least = [math.floor(side / _IMAGENET_CROP + 1e-6) for side in (self.width, self.height)]
        if least[0] * image.height >= least[1] * image.width:
            size = (least[0], least[0] * image.height // image.width)
        else:
            size = (least[1] * image.width // image.height, least[1])
        left, top = round((size[0] - self.width) / 2), round((size[1] - self.height) / 2)
        resized = image.resize(size, Image.Resampling.BILINEAR)
        return resized.crop((left, top, left + self.width, top + self.height))
