"""Decoding and cropping of single images."""

from __future__ import annotations

import math
import random

import numpy as np
from PIL import Image

DECODING_ERRORS = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)
# Only formats that Pillow decodes by itself: some others start external programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")

Box = tuple[float, float, float, float]


def open_picture(path: str) -> Image.Image:
    return Image.open(path, formats=_FORMATS)


def is_grey(picture: Image.Image) -> bool:
    return picture.mode in ("1", "L", "LA", "F") or picture.mode.startswith("I")


def with_channels(picture: Image.Image, channels: int) -> Image.Image:
    if picture.mode.startswith("I"):  # 16 bits, which `convert` would clip rather than scale
        picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.mode == "P":
        picture = picture.convert("RGBA")
    mode = "L" if channels == 1 else "RGB"
    return picture if picture.mode == mode else picture.convert(mode)


def centre_square(width: int, height: int) -> Box:
    side = min(width, height)
    left, top = (width - side) // 2, (height - side) // 2
    return left, top, left + side, top + side


def random_crop(width: int, height: int, chance: random.Random) -> Box:
    """ImageNet's usual crop: 8% to 100% of the area, with an aspect ratio from 3:4 to 4:3."""
    for _ in range(10):
        area = width * height * chance.uniform(0.08, 1.0)
        aspect = math.exp(chance.uniform(math.log(3 / 4), math.log(4 / 3)))
        wide, high = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < wide <= width and 0 < high <= height:
            left, top = chance.randint(0, width - wide), chance.randint(0, height - high)
            return left, top, left + wide, top + high
    return centre_square(width, height)
