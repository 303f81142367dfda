"""A backend that says what a test tells it to, under a real `Model`."""

import numpy as np

from expertstream.checkpoint import open_checkpoint
from expertstream.model import Model
from expertstream.store.counters import Counters
from expertstream.text import ChatTemplate

END = 257
TEMPLATE = (
    "{# <tool_call> #}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if enable_thinking is defined %}{{ enable_thinking }} {{ reasoning_effort }}{% endif %}>"
)


class IdleRuntime:
    name, stats, store_info = "grouped", Counters(), None

    def __init__(self):
        self.path, self.timings = self, {"disk_wait": 0.0}

    def begin_request(self): ...
    def close(self): ...
    def __enter__(self): ...
    def __exit__(self, *exception): ...


class Parrot:
    context, vocabulary_size = 100, 258

    def __init__(self, gguf):
        self.checkpoint, self.runtime = open_checkpoint(gguf), IdleRuntime()
        self.model = Model(self)
        self.model.chat_template = ChatTemplate(TEMPLATE, self.model.tokenizer)
        self.prompts, self.knobs, self._replies = [], None, []

    def says(self, text, then=END):
        """Queue a reply, which may end in an exception."""
        self._replies.append([*self.model.tokenize(text), then])

    def load(self, source, **knobs):
        self.knobs = knobs
        return self.model

    def logits(self, before, new, progress=None):
        if not before:
            self.prompts.append(self.model.detokenize(new))
            self._reply = iter(self._replies.pop(0) if self._replies else [END])
        token = next(self._reply)
        if isinstance(token, BaseException):
            raise token
        return np.where(np.arange(self.vocabulary_size) == token, 99, 0).astype(np.float32)

    def begin_answer(self, tokens): ...
    def end_answer(self, tokens): ...
