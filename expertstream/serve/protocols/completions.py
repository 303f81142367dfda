"""OpenAI's plain completions: prompts are continued as they are, without a chat template."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any

from expertstream.generate.generation import Piece
from expertstream.generate.reply import Answer, Part
from expertstream.serve.failures import invalid
from expertstream.serve.prepare import repeated, text_jobs
from expertstream.serve.protocols.openai import (
    LEAST_LOGPROB,
    MOST_CHOICES,
    ChoicesBody,
    ChoicesOrder,
    spelling,
    text_of,
)
from expertstream.serve.schema import Json, MostTokens, TopCount, only, parse


class CompletionBody(ChoicesBody):
    prompt: Any
    max_tokens: MostTokens = None
    logprobs: TopCount | None = None
    echo: Annotated[Any, only(False)] = None

    @property
    def prompts(self) -> list[Any]:
        prompt = self.prompt
        several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        return prompt if several else [prompt]


class Completions(ChoicesOrder):
    path, id_prefix = "/v1/completions", "cmpl-"
    whole_kind = chunk_kind = "text_completion"

    def read(self, given: Json) -> None:
        body = parse(CompletionBody, given)
        if len(body.prompts) * body.n > MOST_CHOICES:
            raise invalid("prompt", f"the prompts, times n, may be at most {MOST_CHOICES}")
        self.read_streaming(body)
        jobs = text_jobs(
            self.model,
            body.prompts,
            body,
            max_tokens=body.max_tokens,
            answer_stop=body.stop,
            logprobs=body.logprobs,
            response_format=body.response_format,
        )
        self.jobs = repeated(jobs, body.n)
        self._offsets: Counter[int] = Counter()  # in each choice's text

    def content(self, job: int, parts: Sequence[Part]) -> Json:
        return {"text": text_of(parts, Answer)}

    def logprobs(self, job: int, pieces: Sequence[Piece]) -> Json:
        tokenizer, offsets = self.model.tokenizer, []
        for piece in pieces:
            offsets.append(self._offsets[job])
            self._offsets[job] += len(piece.text)
        return {
            "tokens": [spelling(tokenizer, piece.token) for piece in pieces],
            "token_logprobs": [max(piece.logprob or 0.0, LEAST_LOGPROB) for piece in pieces],
            "top_logprobs": [
                {spelling(tokenizer, token): max(value, LEAST_LOGPROB) for token, value in p.top}
                for p in pieces
            ],
            "text_offset": offsets,
        }
