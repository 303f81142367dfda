"""The tokenizer, whichever file format it came from."""

import codecs
from collections.abc import Iterable, Sequence
from numbers import Integral

from expertstream.errors import InputError
from expertstream.text.markers import Markers, Span
from expertstream.text.vocabularies import Vocabulary


class Tokenizer:
    """Turns text into token ids and back. It never changes, so threads may share it."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        markers: Markers,
        *,
        vocabulary_size: int,
        bos: int | None,
        eos: int | None,
        adds_bos: bool,
        end_tokens: frozenset[int],
    ) -> None:
        self._vocabulary = vocabulary
        self.markers = markers
        self.vocabulary_size = vocabulary_size
        self.bos = bos
        self.eos = eos
        self.adds_bos = adds_bos
        self.end_tokens = end_tokens

    def encode(self, text: str, *, add_bos: bool | None = None, special: bool = True) -> list[int]:
        """Tokenise `text`. Without `special`, the spelling of a control token is plain text."""
        if not isinstance(text, str):
            raise InputError(f"text must be a str, not {type(text).__name__}")
        tokens = self.encode_spans(text, plain=[] if special else [(0, len(text))])
        if self.bos is not None and (self.adds_bos if add_bos is None else add_bos):
            tokens.insert(0, self.bos)
        return tokens

    def encode_spans(self, text: str, *, plain: Sequence[Span]) -> list[int]:
        """Tokenise `text`, with no BOS, and with no control token from the `plain` spans."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"the text is not valid Unicode: character {error.start} is the lone surrogate "
                f"{text[error.start]!a}. Give the text as UTF-8"
            ) from None
        tokens: list[int] = []
        position, strip = 0, False
        for start, end, marker in [*self.markers.find(text, plain), (len(text), len(text), None)]:
            between = text[position:start].lstrip() if strip else text[position:start]
            if marker and marker.strips_left:
                between = between.rstrip()
            if between:
                tokens += self._vocabulary.encode(between, first=position == 0)
            if marker:
                tokens.append(marker.token)
                position, strip = end, marker.strips_right
        return tokens

    def decode(self, ids: Iterable[int], *, special: bool = False) -> str:
        """The text of `ids`, with control tokens spelled out only if `special`."""
        shown = [
            token for token in map(self._checked, ids) if special or not self.is_control(token)
        ]
        text = b"".join(map(self.token_bytes, shown)).decode(errors="replace")
        return text.removeprefix(" ") if self._vocabulary.adds_space else text

    def token_bytes(self, token: int) -> bytes:
        """The bytes of one token, which may be part of a character, or a control's spelling."""
        token = self._checked(token)
        marker = self.markers.by_token.get(token)
        return marker.spelling.encode() if marker else self._vocabulary.token_bytes(token)

    def is_control(self, token: int) -> bool:
        marker = self.markers.by_token.get(token)
        return marker is not None and marker.control

    def stream(self, special: bool = False) -> "TextStream":
        return TextStream(self, special)

    def _checked(self, token: int) -> int:
        if not isinstance(token, Integral) or not 0 <= token < self.vocabulary_size:
            raise InputError(
                f"{token!r} is not a token id: ids run from 0 to {self.vocabulary_size - 1}"
            )
        return int(token)


class TextStream:
    """Decodes tokens as they come, and holds back a character until all its bytes are there."""

    def __init__(self, tokenizer: Tokenizer, special: bool) -> None:
        self._tokenizer = tokenizer
        self._special = special
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token: int) -> str:
        data = self._tokenizer.token_bytes(token)
        if self._tokenizer.is_control(token) and not self._special:
            return ""
        return self._decoder.decode(data)

    def flush(self) -> str:
        """End the text. An unfinished character comes out as U+FFFD."""
        return self._decoder.decode(b"", final=True)
