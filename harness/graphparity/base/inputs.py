"""What a request brings besides its tokens: its conversation, its adapter and its images."""

import hashlib
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from graphparity.base.words import plural
from graphparity.errors import UsageError

# What a side may be able to do. Each sampling setting is one more, under its own name.
CONVERSATIONS, ADAPTERS, IMAGES = "conversations", "adapters", "images"
SEEDED_ADAPTER = "seeded:"  # and a number: its weights follow from that and the model's shapes

_COLOUR_FIELDS = 8  # along each edge of a picture
_LONGEST_EDGE = 8192


@dataclass(frozen=True)
class ImageForm:
    """A size of image that a model takes, and the token ids that stand for it in a prompt."""

    height: int
    width: int
    ids: tuple[int, ...]  # what the model's processor makes of one placeholder
    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()


@dataclass(frozen=True)
class Image:
    seed: int
    height: int
    width: int
    start: int  # where its form's ids stand in the prompt
    length: int

    def __post_init__(self) -> None:
        if not (0 < self.height <= _LONGEST_EDGE and 0 < self.width <= _LONGEST_EDGE) or self.start < 0:
            raise UsageError(
                f"an image needs a start of 0 or more, and edges from 1 to {_LONGEST_EDGE} pixels"
            )

    @property
    def end(self) -> int:
        return self.start + self.length

    def pixels(self) -> NDArray[np.uint8]:
        """[height, width, 3]: fields of colour under a fine grain, the same with any numpy."""
        count, fields = self.height * self.width * 3, _COLOUR_FIELDS
        raw = np.frombuffer(hashlib.shake_256(b"%d" % self.seed).digest(count + 3 * fields**2), np.uint8)
        rows, columns = (np.arange(edge) * fields // edge for edge in (self.height, self.width))
        colours = raw[count:].reshape(fields, fields, 3)[rows][:, columns]
        return np.asarray(colours // 4 * 3 + raw[:count].reshape(colours.shape) // 4, np.uint8)


@dataclass(frozen=True)
class Inputs:
    # Requests of one number are turns. Each prompt begins with the prompt and answer of the turn before.
    conversation: int = 0
    adapter: str | None = None  # a LoRA's folder, or a seeded one
    images: tuple[Image, ...] = ()

    @property
    def key(self) -> tuple[str | None, tuple[Image, ...]]:
        """With the tokens, this decides the logits. So a prefix cache must tell keys apart."""
        return self.adapter, self.images

    @property
    def words(self) -> list[str]:
        said = {
            "in a conversation": self.conversation,
            f"with the adapter {self.adapter}": self.adapter,
            f"with {plural(len(self.images), 'image')}": self.images,
        }
        return [words for words, holds in said.items() if holds]


PLAIN = Inputs()
