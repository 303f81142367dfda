"""`expertstream run`: answer one prompt."""

import time
from typing import Annotated, Any

import typer

import expertstream
from expertstream.cli.options import Knobs, ModelArgument, with_knobs
from expertstream.cli.output import tell, write


@with_knobs
def run(
    knobs: Knobs,
    source: ModelArgument,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="What to ask.")],
    max_tokens: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Stop after this many tokens.")
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(min=0, metavar="T", help="0 always takes the likeliest token.")
    ] = None,
    top_k: Annotated[
        int | None, typer.Option(min=0, metavar="K", help="Keep the K likeliest tokens.")
    ] = None,
    top_p: Annotated[
        float | None,
        typer.Option(min=0, max=1, metavar="P", help="Keep the likeliest that add up to P."),
    ] = None,
    min_p: Annotated[
        float | None,
        typer.Option(min=0, max=1, metavar="P", help="Drop those under P times the likeliest."),
    ] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Make sampling repeatable.")
    ] = None,
    stop: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="End before this text. Repeatable.")
    ] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt, without the chat template.")
    ] = False,
) -> None:
    """Answer one prompt."""
    flags = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "seed": seed,
        "stop": stop or None,
    }
    options: dict[str, Any] = {name: value for name, value in flags.items() if value is not None}
    with expertstream.load(source, **knobs) as model:
        started = time.perf_counter()
        if raw:
            answer = model.generate(prompt, **options)
        else:
            answer = model.chat([{"role": "user", "content": prompt}], **options)
        first_text, first_tokens, ends_line = None, 0, True
        try:
            for text in answer:
                if first_text is None:
                    first_text, first_tokens = time.perf_counter(), len(answer.tokens)
                write(text)
                ends_line = text.endswith("\n") if text else ends_line
        finally:
            if not ends_line:
                write("\n")
        ended, tokens = time.perf_counter(), len(answer.tokens)
        parts = [f"{tokens} token{'' if tokens == 1 else 's'}"]
        if first_text is not None:
            parts.append(f"the first after {first_text - started:.2f} s")
            if tokens > first_tokens:
                parts.append(f"then {(tokens - first_tokens) / (ended - first_text):.1f} tok/s")
        path = model.path
        if path == "streamed":
            path += f", hit rate {model.stats.hit_rate:.1%}"
        limit = "; stopped at the token limit" if answer.finish_reason == "length" else ""
        tell(f"{', '.join(parts)}; {path}{limit}")
