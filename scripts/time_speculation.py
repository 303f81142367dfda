"""Time a rewrite and some prose with speculative decoding and without, in memory and streamed.

    python scripts/time_speculation.py MODEL

Runs alternate between `--draft off` and `auto`, and each ratio is the median over the rounds. Each
run opens the model anew, so the gate has to learn what passes cost within the answer that is timed.
"""

import argparse
import statistics
import sys
import time
from typing import Any

import expertstream

FUNCTION = '''def summarise_orders(orders, tax_rate):
    """Add up the paid orders of each customer, with tax."""
    totals = {}
    for order in orders:
        if order["status"] != "paid":
            continue
        customer = order["customer"].strip().lower()
        amount = sum(line["price"] * line["quantity"] for line in order["lines"])
        if order.get("discount"):
            amount -= amount * order["discount"] / 100
        totals[customer] = totals.get(customer, 0) + round(amount * (1 + tax_rate), 2)
    return sorted(totals.items(), key=lambda item: item[1], reverse=True)
'''
# The question, and the least ratio that we aim at.
TASKS = {
    "rewrite": (
        f"```python\n{FUNCTION}```\n\nRewrite this function with the variable `totals` renamed to "
        "`sums`. Change nothing else, and give only the code.",
        1.5,
    ),
    "prose": ("Write an essay on the history of Rome.", 0.97),
}


def timed(model: expertstream.Model, question: str, tokens: int) -> tuple[float, Any]:
    """Tokens per second after the first, by the clock, and the reply."""
    reply = model.chat([{"role": "user", "content": question}], temperature=0, max_tokens=tokens)
    pieces = reply.pieces()
    next(pieces)
    start = time.perf_counter()
    return sum(1 for _ in pieces) / (time.perf_counter() - start), reply


def compare(args: argparse.Namespace, label: str, **knobs: Any) -> bool:
    speeds = {(task, draft): list[float]() for task in TASKS for draft in ("off", "auto")}
    texts, usages = {task: set[str]() for task in TASKS}, {}
    for number in range(args.rounds):
        for draft in ("off", "auto")[:: -1 if number % 2 else 1]:
            with expertstream.load(args.model, draft=draft, threads=args.threads, **knobs) as model:
                for task, (question, _) in TASKS.items():
                    speed, reply = timed(model, question, args.tokens)
                    speeds[task, draft].append(speed)
                    texts[task].add(reply.text)
                    usages[task, draft] = reply.usage
    met = True
    for task, (_, aim) in TASKS.items():
        off, auto, usage = speeds[task, "off"], speeds[task, "auto"], usages[task, "auto"]
        ratio = statistics.median(a / b for a, b in zip(auto, off, strict=True))
        same = len(texts[task]) == 1
        met &= same and ratio >= aim
        print(
            f"{label}, {task}: {statistics.median(off):.1f} tok/s off, "
            f"{statistics.median(auto):.1f} auto, ratio {ratio:.2f} (aim {aim}); "
            f"{usage.accepted} of {usage.drafted} drafts right, {usage.answer_tokens} tokens; "
            f"{'same text' if same else 'THE TEXTS DIFFER'}",
            flush=True,
        )
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--memory", default="640M", help="the budget of the streamed runs")
    parser.add_argument("--only", choices=["memory", "streamed"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=180)
    parser.add_argument("--threads", type=int)
    args, met = parser.parse_args(), True
    if args.only != "streamed":
        met &= compare(args, "in memory", stream=False, context=1024)
    if args.only != "memory":
        met &= compare(args, "streamed", stream=True, context=1024, memory=args.memory)
    sys.exit(not met)


if __name__ == "__main__":
    main()
