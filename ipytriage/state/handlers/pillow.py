"""The pixels of a Pillow image. Pillow pickles only whole images, and drops their format and file."""

from typing import Any

from ..origins import resolve
from .base import Parts, WalkContext
from .instances import Attributes
from .reduced import Reduced


class Pixels(Reduced):
    def recipe_and_contents(self, obj: Any, context: WalkContext) -> tuple[Parts, Parts]:
        colours = obj.getpalettemode() if obj.mode in ("P", "PA") else None
        palette = colours and obj.getpalette(colours, colours)
        data = resolve("PIL.Image", "Image")()._new(obj).tobytes()
        return (obj.mode, *obj.size, data, colours, palette), ()

    def make(self, *recipe: Any) -> object:
        mode, width, height, data, colours, palette = recipe
        image = resolve("PIL.Image", "frombytes")(mode, (width, height), data)
        if palette:
            image.putpalette(palette, colours)
            image.load()
        return image.im


class Drawing(Attributes):
    """An `ImageDraw`. Its native part is made anew over the image's pixels."""

    def attributes(self, obj: object) -> dict[str, Any]:
        return {name: value for name, value in vars(obj).items() if name != "draw"}

    def complete(self, obj: Any, contents: Parts) -> None:
        obj.draw = resolve("PIL.Image", "core").draw(obj.im, int(obj.mode != obj.im.mode))
