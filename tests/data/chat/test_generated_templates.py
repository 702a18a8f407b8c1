"""The rules for chats, on seeded templates that mix the habits of real ones, each of which knows its right answers."""

import random
from dataclasses import dataclass

import pytest

from tests.support.chats import (
    MARKS,
    TOOLS,
    answer,
    call,
    check_rules,
    hf_tokenizer,
    ours,
    result,
    runs_of,
    token_documents,
    user,
    with_template,
)


def printed(*expressions):
    return "".join("{{ " + expression + " }}" for expression in expressions)


@dataclass
class Habits:
    header: str
    end: str
    between: str
    numbers_turns: bool
    trims: bool
    moves_system: bool
    keeps_thoughts: str
    opens_thought: bool
    last_end: str

    @classmethod
    def drawn(cls, dice):
        end = dice.choice(["<done>", "<done>", "<eos>", ""])
        return cls(
            header=dice.choice(["<say>", "<say>me\n", "Me: ", "Me:"]),
            end=end,
            between=dice.choice(["", "\n", "\n\n"]),
            numbers_turns=dice.random() < 0.25,
            trims=dice.random() < 0.5,
            moves_system=dice.random() < 0.25,
            keeps_thoughts=dice.choice(["true", "loop.last", "loop.index0 > ns.asked"]),
            opens_thought=dice.random() < 0.25,
            last_end=dice.choice([end, end, end, "<stop>"]),
        )

    def source(self):
        content = "m.content | trim" if self.trims else "m.content"
        number = "loop.index" if self.numbers_turns else "''"
        next_number = "messages | length + 1" if self.numbers_turns else "''"
        system_here = "loop.last" if self.moves_system else "loop.index0 == 1"
        thought = "'<think>' ~ m.reasoning_content ~ '</think>'"
        end = f"{self.last_end!r} if loop.last and not add_generation_prompt else {self.end!r}"
        opening = self.header + "<think>" * self.opens_thought
        return "".join(
            [
                "{{ bos_token }}{{ tools | tojson }}{% set ns = namespace(asked=0) %}{% for m in messages %}",
                "{% if m.role == 'user' %}{% set ns.asked = loop.index0 %}{% endif %}{% endfor %}",
                "{% for m in messages %}{% if m.role == 'assistant' %}",
                printed(number, repr(self.header), f"{thought} if m.reasoning_content and {self.keeps_thoughts}"),
                printed(content),
                "{% for one in m.tool_calls %}",
                "<call>{{ one.function.name }} {{ one.function.arguments.city }}</call>{% endfor %}",
                printed(end, repr(self.between)),
                "{% elif m.role != 'system' %}<ask>",
                printed(f"messages[0].content if messages[0].role == 'system' and {system_here}"),
                printed(content, "'<done>'", repr(self.between)),
                "{% endif %}{% endfor %}{% if add_generation_prompt %}",
                printed(next_number, repr(opening)),
                "{% endif %}",
            ]
        )

    def written(self, message):
        """What the model has to write for that answer."""
        reasoning = message.get("reasoning_content", "")
        thought = f"<think>{reasoning}</think>" if reasoning else ""
        text = message["content"].strip() if self.trims else message["content"]
        if self.opens_thought:
            thought = f"{reasoning}</think>"
        calls = [
            f"<call>forecast {one['function']['arguments']['city']}</call>" for one in message.get("tool_calls", [])
        ]
        return (thought + text + "".join(calls), self.last_end or "<eos>")


def conversation(dice):
    def text(word, number):
        return f"{dice.choice(['', '', '', ' '])}{word} {number}.{dice.choice(['', '', '', ' ', chr(10)])}"

    thinks = dice.choice([0, 0, 0.5, 1])
    messages = [{"role": "system", "content": "Be brief."}] if dice.random() < 0.5 else []
    for n in range(dice.randint(1, 12)):
        messages.append(user(text("question", n)))
        if dice.random() < 0.25:
            messages += [answer("", tool_calls=[call(f"town {n}.", n)]), result(text("rain", n), n)]
        fields = {"reasoning_content": f"thought {n}."} if dice.random() < thinks else {}
        messages.append(answer(text("answer", n), weight=int(dice.random() < 0.9 or n == 0), **fields))
    return messages


@pytest.fixture(scope="module")
def reference():
    return hf_tokenizer(marks=[*MARKS, "<stop>"])


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [range(start, start + 40) for start in range(0, 120, 40)], ids=str)
def test_each_answer_has_its_prompt_and_bears_loss_alone(reference, seeds):
    base = ours(reference)
    for seed in seeds:
        dice = random.Random(seed)
        habits = Habits.drawn(dice)
        record = {"messages": conversation(dice), "tools": TOOLS}
        tokenizer = with_template(base, habits.source())
        check_rules(record, tokenizer, reference, habits.source())

        documents, _ = token_documents([record], tokenizer)
        found = [
            (reference.decode(ids[start : stop - 1]).strip(), reference.decode(ids[stop - 1]))
            for ids, bears_loss in documents
            for start, stop, is_target in runs_of(bears_loss)
            if is_target
        ]
        answers = [one for one in record["messages"] if one["role"] == "assistant" and one.get("weight", 1)]
        wanted = [(text.strip(), end) for text, end in map(habits.written, answers)]
        assert sorted(found) == sorted(wanted), (seed, habits)
