import random
import string

import pytest

from tests.support.data import documents, random_text, summary
from tests.support.files import write_lines

LETTERS = string.ascii_lowercase


@pytest.mark.parametrize(
    ("prompt", "answer", "rule", "expected"),
    [
        ("QR", "abc", "segment", ["<s>QR[abc</s>]"]),
        ("QR", LETTERS[:13], "drop", ["<s>QR[abcdefghijklm</s>]"]),
        ("QR", LETTERS[:20], "segment", ["<s>QR[abcdefghijklmn]"]),
        ("", LETTERS[:25], "segment", ["<s>[abcdefghijklmnop]", "p[qrstuvwxy</s>]"]),
        ("", LETTERS[:16], "segment", ["<s>[abcdefghijklmnop]", "p[</s>]"]),
        ("", LETTERS[:25], "head", ["<s>[abcdefghijklmnop]"]),
        ("", LETTERS[:25], "drop", []),
        ("Q" * 14, "abc", "segment", []),
    ],
)
def test_cutting_to_16_positions(prompt, answer, rule, expected):
    entries = [
        {
            "path": str(write_lines("a.jsonl", [{"input": prompt, "output": answer}, {"output": "z"}])),
            "oversize_rule": rule,
        }
    ]
    assert sorted(documents(entries=entries, max_length=16, packing=False)) == sorted([*expected, "<s>[z</s>]"])
    assert sum(summary(entries=entries, max_length=16).notes.values()) == (len(prompt + answer) > 15)


def test_do_compact_keeps_both_ends_of_a_prompt_and_all_of_the_answer():
    prompt, answer = random_text(random.Random(0), 200), "A" * 74
    entries = [{"path": str(write_lines("a.jsonl", [{"input": prompt, "output": answer}])), "do_compact": True}]
    # q = 256 - 1 - 74 = 181, so 90 tokens from each end, of which BOS is one.
    assert documents(entries=entries) == [f"<s>{prompt[:89]}{prompt[-90:]}[{answer}</s>]"]
