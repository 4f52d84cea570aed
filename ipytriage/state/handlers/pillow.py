"""The pixels of a Pillow image. Pillow pickles only whole images, and drops their format and file."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..origins import resolve
from .base import Parts
from .instances import Attributes
from .reduced import Reduced

if TYPE_CHECKING:
    from ..graph import Graph


@dataclass(frozen=True)
class Pixels(Reduced):
    def _halves(self, obj: Any, graph: "Graph") -> tuple[Parts, Parts]:
        colours = obj.getpalettemode() if obj.mode in ("P", "PA") else None
        palette = colours and obj.getpalette(colours, colours)
        return (
            obj.mode,
            *obj.size,
            resolve("PIL.Image", "Image")()._new(obj).tobytes(),
            colours,
            palette,
        ), ()

    def make(self, *recipe: Any) -> Any:
        mode, width, height, data, colours, palette = recipe
        image = resolve("PIL.Image", "frombytes")(mode, (width, height), data)
        if palette:
            image.putpalette(palette, colours)
            image.load()
        return image.im


@dataclass(frozen=True)
class Drawing(Attributes):
    """An `ImageDraw`, whose native half is tied to the pixels anew."""

    def attributes(self, obj: Any) -> dict[str, Any]:
        return {name: value for name, value in vars(obj).items() if name != "draw"}

    def complete(self, obj: Any, contents: Parts) -> None:
        obj.draw = resolve("PIL.Image", "core").draw(obj.im, int(obj.mode != obj.im.mode))
