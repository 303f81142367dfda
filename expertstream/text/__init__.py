"""From text to tokens and back: tokenizer, chat template, sampling and generation."""

from expertstream.text.chat_template import ChatTemplate, load_chat_template
from expertstream.text.generation import Generation, Piece
from expertstream.text.loading import load_tokenizer, tokenizer_memory_estimate
from expertstream.text.sampling import Sampler, Sampling, log_probabilities, top_logprobs
from expertstream.text.tokenizer import TextStream, Tokenizer

__all__ = [
    "ChatTemplate",
    "Generation",
    "Piece",
    "Sampler",
    "Sampling",
    "TextStream",
    "Tokenizer",
    "load_chat_template",
    "load_tokenizer",
    "log_probabilities",
    "tokenizer_memory_estimate",
    "top_logprobs",
]
