"""Captioned pictures of one coloured shape: the demo model's training data."""

import math
import random
from dataclasses import dataclass

from PIL import Image, ImageDraw

SIZE = 128
BACKGROUND = (240, 240, 235)
COLOURS = {
    "red": (220, 35, 35),
    "green": (35, 165, 65),
    "blue": (35, 80, 220),
    "yellow": (245, 210, 30),
    "orange": (245, 135, 25),
    "purple": (135, 55, 185),
    "pink": (245, 125, 185),
    "black": (25, 25, 25),
}
# The corners of each outline on the unit circle, as (count, angle of the first).
SHAPES = {"circle": (90, 0), "square": (4, 45), "triangle": (3, -90), "diamond": (4, 0)}
POSITIONS = {
    "centre": (0, 0),
    "left": (-1, 0),
    "right": (1, 0),
    "top": (0, -1),
    "bottom": (0, 1),
    "top left": (-1, -1),
    "top right": (1, -1),
    "bottom left": (-1, 1),
    "bottom right": (1, 1),
}
OPENINGS = ["a"] * 6 + ["", "an", "the", "one", "a picture of a", "a photo of a", "draw a", "a lovely"]
PREPOSITIONS = ["in the", "on the", "at the", "to the", "at", ""]
SYNONYMS = {"centre": ["center", "middle"], "top": ["upper"], "bottom": ["lower"]}
SUPERSAMPLING = 4


@dataclass(frozen=True)
class Scene:
    colour: str
    shape: str
    position: str


def random_scene(rng: random.Random) -> Scene:
    position = "centre" if rng.random() < 0.2 else rng.choice(list(POSITIONS))
    return Scene(rng.choice(list(COLOURS)), rng.choice(list(SHAPES)), position)


def draw(scene: Scene, rng: random.Random) -> Image.Image:
    """Draws the scene with a random size and offset. No caption states those, so the model leaves them to the seed."""
    side = SIZE * SUPERSAMPLING
    x, y = (side * (0.5 + 0.25 * step + rng.uniform(-0.015, 0.015)) for step in POSITIONS[scene.position])
    radius = side * rng.uniform(0.18, 0.22)
    corners, first = SHAPES[scene.shape]
    angles = [math.radians(first + 360 * corner / corners) for corner in range(corners)]
    picture = Image.new("RGB", (side, side), BACKGROUND)
    outline = [(x + radius * math.cos(angle), y + radius * math.sin(angle)) for angle in angles]
    ImageDraw.Draw(picture).polygon(outline, fill=COLOURS[scene.colour])
    return picture.reduce(SUPERSAMPLING)


def caption(scene: Scene, rng: random.Random) -> str:
    """Returns one of the ways to ask for the scene. With no position, the shape is in the centre."""
    words = [rng.choice(OPENINGS), scene.colour if rng.random() < 0.97 else "", scene.shape]
    if scene.position != "centre" or rng.random() < 0.35:
        place = [rng.choice([word, word, *SYNONYMS.get(word, [])]) for word in scene.position.split()]
        preposition = rng.choice(PREPOSITIONS)
        separator = rng.choice([" "] * 4 + ["-"])
        words += [preposition, separator.join(place)]
        if len(place) == 2 and rng.random() < 0.2:
            words.append("corner")
    if rng.random() < 0.05:
        words.append("on a white background")
    text = " ".join(filter(None, words)) + rng.choice(["", "", "", "."])
    return text.capitalize() if rng.random() < 0.2 else text
