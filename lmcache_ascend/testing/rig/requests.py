"""The rig's requests: their prompts, the answers to expect, and what happened to them."""

import hashlib
import random
from dataclasses import dataclass, field

import numpy as np

VOCABULARY = 32000
_FIRST_TOKEN = 10  # lower ids are left for stop and placeholder tokens
_MASK = 2**64 - 1


def prompt(length: int, seed: int = 0) -> list[int]:
    """Random tokens. Of two prompts with one seed, the shorter is a prefix of the longer."""
    return random.Random(seed).choices(range(_FIRST_TOKEN, VOCABULARY), k=length)


def digest(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


@dataclass(frozen=True)
class Image:
    identifier: str
    offset: int
    length: int


class Text:
    """A prompt with the model's one continuation of it, and a hash of each prefix."""

    def __init__(self, tokens: list[int], length: int, root: int, images: list[Image]) -> None:
        pixels = {
            position: digest(image.identifier)
            for image in images
            for position in range(image.offset, image.offset + image.length)
        }
        self.tokens = list(tokens)
        hashes, state = [], root
        for position in range(length):
            if position == len(self.tokens):
                self.tokens.append(_FIRST_TOKEN + state % (VOCABULARY - _FIRST_TOKEN))
            state ^= self.tokens[position] ^ pixels.get(position, 0)
            state = state * 0x9E3779B97F4A7C15 & _MASK
            state ^= state >> 29
            hashes.append(state)
        self.hashes = np.array(hashes, dtype=np.uint64)  # [p] covers the tokens 0 to p inclusive


@dataclass
class Request:
    """A request and its progress, which the rig updates at each step."""

    id: str
    prompt: list[int]
    max_tokens: int
    text: Text = field(repr=False)
    output: list[int] = field(default_factory=list)
    restored: int = 0  # tokens that the scheduler took from the connector, over all admissions
    computed: int = 0  # tokens that the model ran, without drafts
    admissions: int = 0  # more than one after a preemption
    finish_reason: str | None = None  # "length" for a request that ran to its end

    @property
    def answered(self) -> bool:
        """Whether it ran to its end and gave the model's answer."""
        answer = self.text.tokens[len(self.prompt) :][: self.max_tokens]
        return self.finish_reason == "length" and self.output == answer

    def __repr__(self) -> str:
        return (
            f"<request {self.id}: {len(self.prompt)} tokens, {self.restored} restored, "
            f"{self.computed} computed, {len(self.output)} generated, {self.finish_reason}>"
        )
