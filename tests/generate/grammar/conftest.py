"""Replies through the real request path, from a "model" that only has wishes."""

import random
import re
from types import SimpleNamespace

import numpy as np
import pytest
from gguf.vocab import bytes_to_unicode

from expertstream.generate.generation import Generation
from expertstream.generate.grammar.matching import Compiler
from expertstream.generate.preparation import Preparer
from expertstream.generate.rendering import Rendering, Sequel
from expertstream.generate.reply import Answer, Reasoning
from expertstream.generate.sampler import Sampling
from expertstream.text import TokenLimit, load_tokenizer
from expertstream.text.reply_formats import FORMATS
from expertstream.text.tool_calls import ToolCall

END = "<|endoftext|>"


class Writer:
    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        backend, size = SimpleNamespace(borrow=lambda nbytes: True), tokenizer.vocabulary_size
        compiler = Compiler(tokenizer, backend, lambda function: function())
        self.preparer = Preparer(tokenizer, TokenLimit(10_000), size, Sampling(), compiler, None)

    def chat(self, format, prompt_end="", **options):
        prompt = self.tokenizer.encode("Hello" + prompt_end)
        template = SimpleNamespace(source=" ".join([*format.signs, format.reasoning[1]]))
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Rendering, "prompt_and_sequel", lambda *_: (prompt, Sequel()))
            return self.preparer.for_chats(template, temperature=0, **options)([])

    def plain(self, **options):
        return self.preparer.for_prompts(temperature=0, **options)("Hello")

    def write(self, prepared, phrases, seed=0, most=1500):
        """It goes on with a phrase while it may, and where it may not, picks at random."""
        request = Generation(*prepared, self.tokenizer, len(prepared.prompt) + most, lambda: None)
        rng, phrases, wished = np.random.default_rng(seed), iter(phrases), []
        while not request.finished:
            wished = wished or self.tokenizer.encode(next(phrases, END), add_bos=False)
            logits = rng.random(self.tokenizer.vocabulary_size, np.float32)
            logits[wished[0]] = 2
            request.accept(logits)
            wished = wished[1:] if request.tokens[-1] == wished[0] else []
        request.publish()
        parts = [part for delta in request.deltas for part in delta.parts]
        return SimpleNamespace(
            answer="".join(part.text for part in parts if isinstance(part, Answer)),
            reasoning="".join(part.text for part in parts if isinstance(part, Reasoning)),
            calls=[part for part in parts if isinstance(part, ToolCall)],
            text="".join(delta.piece.text for delta in request.deltas),
            written=self.tokenizer.decode(request.tokens[len(prepared.prompt) :], special=True),
            tokens=request.tokens[len(prepared.prompt) :],
            stopped=request.pipeline.stopped,
        )

    def babble(self, prepared, phrases, seed):
        rng = random.Random(seed)
        phrases = [*phrases, *'""}}]],1a\n', "é🦀", "null", "<|im_start|>", END]
        return self.write(prepared, iter(lambda: rng.choice(phrases), None), seed)


@pytest.fixture(scope="session")
def writer():
    """Its tokens are single bytes, and the markers of every reply format."""
    spelled = " ".join(marker for format in FORMATS for marker in format.markers)
    controls = sorted(set(re.findall(r"<[|｜][^<>]*>|<\w+\|>|｜DSML｜", spelled)) - {"<|end|>"})
    controls += ["<|end|>", "<|call|>", "<|return|>", "<|im_start|>", END]
    words = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    keys = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": [*bytes_to_unicode().values(), *words, *controls],
        "token_type": [1] * 256 + [4] * len(words) + [3] * len(controls),
        "merges": [],
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return Writer(load_tokenizer(SimpleNamespace(format="gguf", metadata=metadata)))


@pytest.fixture
def writer_for():
    return Writer
