"""Generated arithmetic problems, so that fine-tuning runs without a download."""

from random import Random

from ddp_lab.workloads.data.conversations import Conversation, exchange

_NAMES = ("Ada", "Ben", "Chen", "Dara", "Eli", "Femi", "Gus", "Hana", "Ivan", "Jo", "Kofi", "Lena", "Mia")
_THINGS = ("apples", "beads", "books", "cards", "coins", "eggs", "nails", "pens", "shells", "stamps")
_GAINS = ("buys", "finds", "gets", "wins")
_LOSSES = ("sells", "loses", "donates", "trades")
_MAX_STEPS = 5


def word_problems(count: int, seed: int) -> list[Conversation]:
    """Problems of one to five steps, so that a batch has padding as with real data."""
    random = Random(seed)
    return [exchange(*_problem(random), f"word problem {number}") for number in range(1, count + 1)]


def _problem(random: Random) -> tuple[str, str]:
    name, things = random.choice(_NAMES), random.choice(_THINGS)
    total = random.randrange(10, 100)
    story, working = [f"{name} has {total} {things}."], []
    for _ in range(random.randint(1, _MAX_STEPS)):
        event, operation, result = _step(random, total)
        story.append(f"{name} {event}.")
        working.append(f"{total} {operation} = {result}.")
        total = result
    return " ".join([*story, "How many now?"]), " ".join([*working, f"Answer: {total}"])


def _step(random: Random, total: int) -> tuple[str, str, int]:
    """What happens, its arithmetic, and the new total."""
    draw = random.random()
    if draw < 0.15 and total < 300:
        verb, factor = random.choice((("doubles", 2), ("triples", 3)))
        return f"{verb} them", f"* {factor}", total * factor
    if draw < 0.55 and total > 3:
        amount = random.randrange(2, total - 1)
        return f"{random.choice(_LOSSES)} {amount}", f"- {amount}", total - amount
    amount = random.randrange(2, 100)
    return f"{random.choice(_GAINS)} {amount} more", f"+ {amount}", total + amount
