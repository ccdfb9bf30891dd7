"""Bar charts of very unequal sizes, each with a question: the data that needs no download."""

import io
import random

from PIL import Image, ImageDraw

from ddp_lab.workloads.data.image_questions import ImageQuestion
from ddp_lab.workloads.data.images import Picture

# Width and height, taken in turn. LLaVA-OneVision cuts them into 2, 3, 7, 2, 17, 3, 5 and 2 patches.
_SIZES = ((320, 300), (310, 520), (800, 557), (360, 240), (1280, 1200), (640, 360), (420, 700), (200, 340))
_NAMES = ("North", "South", "East", "West", "Coast", "Hills")


def drawn_charts(count: int, seed: int) -> list[ImageQuestion]:
    generator = random.Random(seed)
    return [_chart(generator, _SIZES[index % len(_SIZES)], f"drawn chart {index}") for index in range(count)]


def _chart(generator: random.Random, size: tuple[int, int], where: str) -> ImageQuestion:
    names = generator.sample(_NAMES, generator.randint(3, len(_NAMES)))
    bars = dict(zip(names, generator.sample(range(5, 100), len(names)), strict=True))
    asked = generator.choice(names)
    question, answer = generator.choice(
        [
            ("Which bar is the highest?", max(bars, key=bars.__getitem__)),
            (f"What is the value of {asked}?", str(bars[asked])),
            ("What is the sum of all the bars?", str(sum(bars.values()))),
        ]
    )
    colour = (generator.randrange(200), generator.randrange(200), generator.randrange(200))
    return ImageQuestion(Picture(_draw(bars, size, colour), where), question, answer, where)


def _draw(bars: dict[str, int], size: tuple[int, int], colour: tuple[int, int, int]) -> bytes:
    image = Image.new("P", size, (255, 255, 255))
    draw, slot, floor = ImageDraw.Draw(image), size[0] / len(bars), size[1] - 20
    for index, (name, value) in enumerate(bars.items()):
        left, top = (index + 0.15) * slot, floor - (floor - 20) * value / 100
        draw.rectangle((left, top, left + 0.7 * slot, floor), fill=colour)
        draw.text((left, top - 14), str(value), fill=(0, 0, 0))
        draw.text((left, floor + 4), name, fill=(0, 0, 0))
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()
