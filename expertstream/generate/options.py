"""How one reply is to be written. Options never change, so any number of replies may share them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Self

from expertstream.errors import InputError
from expertstream.generate.pipeline import Rules
from expertstream.generate.prompts import checked_stops
from expertstream.generate.rendering import Sequel
from expertstream.generate.sampler import Sampling, check_whole_number

if TYPE_CHECKING:
    from expertstream.generate.grammar.matching import Grammar


class OptionError(InputError):
    """An option that cannot be used. `param` is the path to it, such as `tools.0.function`."""

    def __init__(self, param: str, message: str) -> None:
        super().__init__(param, message)
        self.param = param

    def __str__(self) -> str:
        return str(self.args[1])


@dataclass(frozen=True)
class Options:
    sampling: Sampling
    rules: Rules
    max_tokens: int | None = None
    logprobs: int | None = None  # asks for each token's, with so many of the likeliest
    sequel: Sequel = field(default_factory=Sequel)  # a chat's, for prefix reuse
    grammar: "Grammar | None" = None

    @classmethod
    def checked(
        cls,
        vocabulary_size: int,
        defaults: Sampling,
        /,
        max_tokens: int | None = None,
        stop: Sequence[str] | None = None,
        logprobs: int | None = None,
        special: bool = False,
        answer_stop: Sequence[str] | None = None,
        **sampling: Any,
    ) -> Self:
        """From the arguments of `Model.generate`."""
        known = [each.name for each in fields(Sampling)]
        if unknown := sampling.keys() - known:
            raise InputError(
                f"there is no option {min(unknown)!r}; the options are max_tokens, stop, logprobs, "
                f"special, progress, response_format, regex, choices, {', '.join(known)}"
            )
        for name, value in (("max_tokens", max_tokens), ("logprobs", logprobs)):
            if value is not None:
                check_whole_number(name, value)
        rules = Rules(checked_stops(stop), checked_stops(answer_stop), special)
        given = {name: value for name, value in sampling.items() if value is not None}
        chosen = replace(defaults, **given)
        chosen.check_vocabulary(vocabulary_size)
        return cls(chosen, rules, max_tokens, logprobs)

    def nth(self, index: int) -> Self:
        """For one of several answers to a prompt, which one seed would make all the same."""
        seed = self.sampling.seed
        if seed is None:
            return self
        return replace(self, sampling=replace(self.sampling, seed=seed + index))
