import io
import random
import struct
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from ddp_lab.core.errors import InvalidInput
from ddp_lab.workloads.data.charts import drawn_charts
from ddp_lab.workloads.data.images import Picture


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def noise(width, height):
    return Image.frombytes("RGB", (width, height), random.Random(0).randbytes(3 * width * height))


def png_claiming(width, height):
    data = saved(Image.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.parametrize(
    ("image", "format", "expected"),
    [
        (Image.new("RGBA", (4, 3), (0, 0, 0, 0)), "PNG", (255, 255, 255)),
        (Image.new("RGBA", (4, 3), (200, 0, 0, 255)), "PNG", (200, 0, 0)),
        (Image.new("LA", (4, 3), (0, 51)), "PNG", (204, 204, 204)),
        (Image.new("P", (4, 3), (10, 20, 30)), "GIF", (10, 20, 30)),
        (Image.new("L", (4, 3), 70), "JPEG", (70, 70, 70)),
        (Image.new("1", (4, 3), 1), "PNG", (255, 255, 255)),
        (Image.new("I;16", (4, 3), 100 * 257), "PNG", (100, 100, 100)),
        (Image.new("CMYK", (4, 3), (255, 0, 0, 0)), "JPEG", (0, 255, 255)),
    ],
)
def test_every_mode_looks_as_in_a_viewer(image, format, expected):
    loaded = Picture(saved(image, format), "here:1").load()
    assert (loaded.mode, loaded.size) == ("RGB", (4, 3))
    assert loaded.getpixel((1, 1)) == pytest.approx(expected, abs=2)


def test_a_palettes_transparent_colour_is_white():
    data = saved(Image.new("P", (2, 2), (0, 0, 0)), transparency=0)
    assert Picture(data, "here:1").load().getpixel((0, 0)) == (255, 255, 255)


@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 9), st.sampled_from(["PNG", "JPEG", "WEBP", "TIFF"]))
def test_exif_turns_the_size_and_the_pixels_alike(width, height, orientation, format):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    data = saved(noise(width, height), format, exif=exif)
    picture, expected = Picture(data, "here:1"), ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert picture.size() == picture.load().size == expected.size
    assert picture.load().tobytes() == expected.tobytes()


@pytest.mark.parametrize("format", ["PNG", "JPEG"])
def test_the_size_needs_only_the_header_and_the_pixels_need_all(format):
    data = saved(noise(90, 60), format)
    picture = Picture(data[: len(data) // 2], "rows.csv:7")
    assert picture.size() == (90, 60)
    with pytest.raises(InvalidInput, match=r"rows\.csv:7: the image is truncated"):
        picture.load()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (None, "does not exist"),
        (b"", "in no format"),
        (b"<svg/>", "in no format"),
        (png_claiming(10_000, 10_000), "10000 x 10000, which is more than 80,000,000 pixels"),
        (png_claiming(100_000, 100_000), "more than 80,000,000 pixels"),
    ],
    ids=["missing", "empty", "svg", "large", "absurd"],
)
def test_a_bad_image_is_named_with_its_row(tmp_path, data, cause):
    if data is not None:
        (tmp_path / "chart.png").write_bytes(data)
    with pytest.raises(InvalidInput, match=rf"rows\.csv:7: the image .*chart\.png .*{cause}"):
        Picture(tmp_path / "chart.png", "rows.csv:7").size()


def test_drawn_charts_follow_the_seed_and_differ_in_size():
    charts = drawn_charts(8, seed=1)
    assert charts == drawn_charts(8, seed=1) != drawn_charts(8, seed=2)
    assert len({chart.picture.size() for chart in charts}) == 8
    assert all(len(chart.picture.load().getcolors()) >= 3 for chart in charts)
