"""How much text may be given. docs/CHAT.md states these limits."""

from collections.abc import Callable
from dataclasses import dataclass

from expertstream.errors import ContextFullError


@dataclass(frozen=True)
class TokenLimit:
    """The most tokens that a text may come to. Whoever is given one stops soon after passing it."""

    most: int
    advice: Callable[[int], str] = lambda tokens: ""  # what would hold so many, as a sentence

    def check(self, tokens: int) -> None:
        if tokens > self.most:
            raise self.error(tokens)

    def error(self, tokens: int, *, estimated: bool = False) -> ContextFullError:
        count = f"about {tokens}" if estimated else tokens
        # The advice leaves room for an answer, and for what an estimate may be out by.
        advice = self.advice(tokens + tokens // 8 * estimated + 256)
        return ContextFullError(
            f"{count} tokens do not fit the context of {self.most}. Give fewer. {advice}".rstrip()
        )
