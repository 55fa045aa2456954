"""Image files as model inputs."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import ExifTags, Image, ImageOps, ImageSequence

from mcu_core.base.arrays import Array
from mcu_core.base.errors import DataError
from mcu_core.data.fitting import Notify, row_shape
from mcu_core.model.memory_format import TensorSpec, quantize

Preset = Literal["unit", "raw", "imagenet"]
SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
DESCRIPTIONS = {
    "unit": "scaled to 0..1",
    "raw": "left as 0..255",
    "imagenet": "resized, cropped and normalised as for ImageNet",
}
_MAY_HAVE_PAGES = (".gif", ".png", ".tif", ".tiff", ".webp")
_LIGHT = 192
_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
_IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)
_IMAGENET_CROP = 224 / 256


def default_preset(spec: TensorSpec) -> Preset:
    """What the input's type, or else its calibrated range, says about pixel values."""
    if spec.as_stored and spec.dtype == "int16":
        return "raw" if (spec.scale or 1) * 2**15 > 16 else "unit"
    if np.dtype(spec.dtype).kind != "f":
        return "raw"
    low, high = spec.value_range or (0, 1)
    if low < -0.05 * high:
        raise DataError(
            f"The input '{spec.name}' was calibrated on {low:.3g}..{high:.3g}, so it takes "
            "normalised images. Pass --preprocess imagenet, or give preprocessed arrays."
        )
    return "raw" if high > 16 else "unit"


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as file:
            yield file
    except (
        OSError,
        ValueError,
        SyntaxError,
        EOFError,
        TypeError,
        Image.DecompressionBombError,
    ) as error:
        raise DataError(f"Cannot read the image {path}: {error}. Remove or replace it.") from None


def pages_of(path: Path) -> list[int]:
    """The pages or frames that are pictures of their own, which a camera's previews are not."""
    if path.suffix.lower() not in _MAY_HAVE_PAGES:
        return [0]
    with _opened(path) as file:
        if getattr(file, "n_frames", 1) == 1:
            return [0]
        is_preview = [
            bool(getattr(page, "tag_v2", {}).get(ExifTags.Base.NewSubfileType, 0) & 1)
            for page in ImageSequence.Iterator(file)
        ]
    return [page for page, preview in enumerate(is_preview) if not preview] or [0]


def size_of(path: Path) -> tuple[int, int]:
    """The upright width and height."""
    with _opened(path) as file:
        is_turned = file.format != "TIFF" and file.getexif().get(ExifTags.Base.Orientation) in (
            5,
            6,
            7,
            8,
        )
        return (file.height, file.width) if is_turned else file.size


def open_image(path: Path, page: int, notify: Notify) -> Image.Image:
    """The image upright, in 8-bit grey or RGB. `notify` is told of each choice that this takes."""
    with _opened(path) as file:
        file.seek(page)
        image = ImageOps.exif_transpose(file)
        if image.mode == "F":
            raise ValueError("its pixels are floats")
        if image.mode.startswith("I"):
            return _in_eight_bits(np.asarray(image), notify)
        grey = image.mode in ("1", "L", "LA")
        if image.has_transparency_data:
            image = _on_a_background(image.convert("RGBA"), notify)
        return image.convert("L" if grey else "RGB")


def _in_eight_bits(pixels: Array, notify: Notify) -> Image.Image:
    """Grey pixels of 16 or 32 bits, which often hold values of fewer."""
    if pixels.min() < 0 or pixels.max() > 65535:
        raise ValueError(f"its pixels run from {pixels.min()} to {pixels.max()}, past 16 bits")
    if pixels.max() > 255:
        pixels = pixels >> 8
    elif pixels.any():
        notify("holds only 0..255 in wider pixels, so 255 was taken as white")
    return Image.fromarray(pixels.astype(np.uint8))


def _on_a_background(image: Image.Image, notify: Notify) -> Image.Image:
    """White, unless the picture is so light that it would vanish there."""
    opacity = np.asarray(image.getchannel("A"))
    if opacity.min() == 255:
        return image
    if not opacity.any():  # Some writers leave the channel at zero, and mean nothing by it.
        notify("is wholly transparent, so its transparency was ignored")
        return image
    colour = "black" if np.asarray(image.convert("L"))[opacity > 0].min() >= _LIGHT else "white"
    notify(f"has transparent parts, which were made {colour}")
    return Image.alpha_composite(Image.new("RGBA", image.size, colour), image)


@dataclass(frozen=True)
class ImageReader:
    height: int
    width: int
    channels: int
    channels_first: bool
    preset: Preset
    # An input that takes its stored integers, as in a .tflite file.
    quantized: TensorSpec | None = None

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
        takes_reals = np.dtype(spec.dtype).kind == "f" or spec.as_stored
        if preset == "imagenet" and (channels != 3 or not takes_reals):
            raise DataError("The imagenet preset needs a float RGB input. Use unit or raw.")
        return cls(height, width, channels, first, preset, spec if spec.as_stored else None)

    def read(self, path: Path, page: int, notify: Notify) -> Array:
        image = open_image(path, page, notify).convert("RGB" if self.channels == 3 else "L")
        if self.preset == "imagenet":
            image = self._centre_crop(image)
        else:
            image = image.resize((self.width, self.height), Image.Resampling.BILINEAR)
        pixels = np.asarray(image, np.float32).reshape(self.height, self.width, self.channels)
        if self.preset != "raw":
            pixels = pixels / np.float32(255)
        if self.preset == "imagenet":
            pixels = (pixels - _IMAGENET_MEAN) / _IMAGENET_STD
        pixels = self._stored(pixels, notify)
        return pixels.transpose(2, 0, 1) if self.channels_first else pixels

    def _stored(self, pixels: Array, notify: Notify) -> Array:
        """Raw pixels fill an 8-bit input's range, as firmware feeds it. Others are quantized."""
        if (spec := self.quantized) is None or (self.preset, spec.dtype) == ("raw", "uint8"):
            return pixels
        if (self.preset, spec.dtype) == ("raw", "int8"):
            notify("was fed to an int8 input as its pixels less 128")
            return pixels - 128
        return quantize(pixels, spec.scale or 1, spec.zero_point, spec.dtype, halves_away=True)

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
