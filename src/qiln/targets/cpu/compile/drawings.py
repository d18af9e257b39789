"""Pictures to calibrate and to test a tower on: print, a chart, and something like a photograph.

They must be the same on every machine, so they use Pillow's bitmap font and integer arithmetic.
"""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFont

SIDE = 512
_HALF = SIDE // 2
QUESTION = "Describe the picture."


@dataclass(frozen=True)
class Drawing:
    seed: int
    sign: str
    lines: tuple[str, ...]

    @property
    def answer(self) -> str:
        """To QUESTION. A model predicts it well only if it has read the picture."""
        return (
            f' The picture has a sign at the top that says "{self.sign}" in white letters. Below '
            "the sign there are four circles of different colours, on a colourful background. "
            f"At the bottom left there is a list in black letters: {', '.join(self.lines)}. "
            "At the bottom right there is a bar chart with five bars on a white background."
        )

    def draw(self) -> Image.Image:
        random = np.random.RandomState(self.seed)  # whose stream NumPy keeps from changing
        picture = _scene(random)
        picture.paste(_print((self.sign,), 4, _colour(random, 110), "white"), (24, 24))
        picture.paste(_chart(random), (_HALF, _HALF))
        picture.paste(_print(self.lines, 3, "white", "black"), (0, _HALF))
        return picture


FOR_CALIBRATION = Drawing(1, "North Gate 27", ("Tea 2.40", "Bread 3.15", "Eggs 4.90", "Sum 10.45"))
HELD_OUT = Drawing(2, "Library closed", ("Paris 814", "Lima 362", "Oslo 957", "Cairo 205"))


def _colour(random: np.random.RandomState, most: int = 256) -> tuple[int, ...]:
    return tuple(random.randint(0, most, 3).tolist())


def _scene(random: np.random.RandomState) -> Image.Image:
    """Shapes over noise that, as in a photograph, is weaker the finer it is."""
    values = np.full((SIDE, SIDE, 3), 128, np.int32)
    for cells, weakening in (3, 1), (12, 3), (48, 6), (_HALF, 8):
        noise = Image.fromarray(random.randint(0, 256, (cells, cells, 3)).astype(np.uint8))
        spread = np.asarray(noise.resize((SIDE, SIDE), Image.Resampling.BILINEAR), np.int32)
        values += (spread - 128) // weakening
    scene = Image.fromarray(values.clip(0, 255).astype(np.uint8))
    pen = ImageDraw.Draw(scene)
    for left in range(16, SIDE - 64, 120):
        top, size = 96 + int(random.randint(60)), 40 + int(random.randint(50))
        pen.ellipse((left, top, left + size, top + size), _colour(random))
    return scene


def _print(
    lines: tuple[str, ...], scale: int, paper: str | tuple[int, ...], ink: str
) -> Image.Image:
    width, height = 6 * max(map(len, lines)) + 12, 16 * len(lines)
    page = Image.new("RGB", (width, height), paper)
    for index, line in enumerate(lines):
        ImageDraw.Draw(page).text(
            (6, 16 * index + 2), line, ink, ImageFont.load_default_imagefont()
        )
    return page.resize((width * scale, height * scale), Image.Resampling.BILINEAR)


def _chart(random: np.random.RandomState) -> Image.Image:
    chart = Image.new("RGB", (_HALF, _HALF), "white")
    pen, floor = ImageDraw.Draw(chart), _HALF - 24
    for left in range(32, _HALF - 32, 44):
        height = 30 + int(random.randint(170))
        pen.rectangle((left, floor - height, left + 30, floor), _colour(random, 220))
        pen.text((left + 6, floor + 6), str(height), "black", ImageFont.load_default_imagefont())
    pen.line([(20, 12), (20, floor), (_HALF - 8, floor)], "black")
    return chart
