import random
import re

from ddp_lab.workloads.data.word_problems import word_problems

TEXTS = [tuple(m["content"] for m in problem.messages) for problem in word_problems(2000, seed=0)]


def test_the_seed_alone_decides():
    state = random.getstate()
    assert word_problems(20, seed=1) == word_problems(20, seed=1) != word_problems(20, seed=2)
    assert random.getstate() == state


def test_problems_are_distinct_and_vary_in_length():
    lengths = [len(question + answer) for question, answer in TEXTS]
    assert len(set(TEXTS)) >= 1995
    assert 55 <= min(lengths) < 75 and 190 < max(lengths) <= 230
    assert all((question + answer).isascii() for question, answer in TEXTS)


def test_the_working_follows_the_story():
    for question, answer in TEXTS:
        opening, *events, _ = (sentence.split() for sentence in question.split(". "))
        total, steps = int(opening[2]), []
        for _, verb, amount, *more in events:
            before = total
            if amount == "them":
                total *= {"doubles": 2, "triples": 3}[verb]
                steps.append(f"{before} * {total // before} = {total}.")
            else:
                total += int(amount) if more else -int(amount)
                steps.append(f"{before} {'+' if more else '-'} {amount} = {total}.")
        assert answer == " ".join([*steps, f"Answer: {total}"])
        assert not re.search(r"-\d", answer)
