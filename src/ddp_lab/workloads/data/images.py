"""Users' images: their size from the header alone, and their pixels as upright RGB."""

import io
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from PIL import ExifTags, Image, UnidentifiedImageError

from ddp_lab.core.errors import InvalidInput

MAX_PIXELS = 80_000_000  # 240 MB as RGB, and a processor makes several copies
_TURN = Image.Transpose
# By EXIF orientation. From 5 on, width and height change places.
_UPRIGHT = {
    2: _TURN.FLIP_LEFT_RIGHT,
    3: _TURN.ROTATE_180,
    4: _TURN.FLIP_TOP_BOTTOM,
    5: _TURN.TRANSPOSE,
    6: _TURN.ROTATE_270,
    7: _TURN.TRANSVERSE,
    8: _TURN.ROTATE_90,
}


@dataclass(frozen=True)
class Picture:
    """An image that has not been opened yet."""

    source: Path | bytes
    where: str  # the row that it belongs to

    def size(self) -> tuple[int, int]:
        """The width and height that `load` will give. It decodes no pixel."""
        with self._opened() as image:
            return (image.height, image.width) if _orientation(image) >= 5 else image.size

    def load(self) -> Image.Image:
        with self._opened() as image:
            turn, rgb = _UPRIGHT.get(_orientation(image)), _as_rgb(image)
        return rgb if turn is None else rgb.transpose(turn)

    @contextmanager
    def _opened(self) -> Iterator[Image.Image]:
        source = self.source
        subject = f"{self.where}: the image {source}" if isinstance(source, Path) else f"{self.where}: the image"
        too_large = f"more than {MAX_PIXELS:,} pixels. Scale it down, or remove the row."
        try:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                image = Image.open(source if isinstance(source, Path) else io.BytesIO(source))
            with image:
                if image.width * image.height > MAX_PIXELS:
                    raise InvalidInput(f"{subject} is {image.width} x {image.height}, which is {too_large}")
                yield image
        except Image.DecompressionBombError:
            raise InvalidInput(f"{subject} has {too_large}") from None
        except (FileNotFoundError, NotADirectoryError):
            raise InvalidInput(
                f"{subject} does not exist. Correct the path, which counts from the data's folder, or remove the row."
            ) from None
        except UnidentifiedImageError:
            raise InvalidInput(
                f"{subject} is cut off, or in no format that Pillow reads. Save it as PNG or JPEG, or remove the row."
            ) from None
        except (OSError, SyntaxError, ValueError, EOFError, struct.error) as error:  # each decoder has its own
            if reason := getattr(error, "strerror", None):
                raise InvalidInput(f"{subject} cannot be read: {reason}. Check the path and its permissions.") from None
            raise InvalidInput(
                f"{subject} is truncated or damaged ({error}). Copy it again, or remove the row."
            ) from None


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow turns these itself
        return 1
    try:
        # A PNG's own getexif() decodes the whole image, to look for EXIF data behind the pixels.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, struct.error):  # viewers too show an image whose EXIF data is damaged
        return 1
    return orientation if orientation in _UPRIGHT else 1


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # convert() would clip at 255, and leave nearly all of it white
        image = image.convert("I").point(lambda value: value / 257)
    if not image.has_transparency_data:
        return image.convert("RGB")
    # Transparent pixels are mostly stored as black, and so is a chart's text.
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
