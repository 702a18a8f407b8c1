import json
import random
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
WORDS = ["rank", "node", "token", "shard", "queue", "loss", "step", "save", "the", "a", "of", "größe", "数据"]


def write(path, content):
    """Text and bytes as they are; anything else as JSON."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(content, str | bytes):
        content = json.dumps(content, indent=1)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def write_lines(path, records):
    return write(path, "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def sentences(count, seed=0, longest=12):
    dice = random.Random(seed)
    return [f"{n} " + " ".join(dice.choices(WORDS, k=dice.randint(1, longest))) for n in range(count)]


def pairs(count, seed=0):
    texts = zip(sentences(count, seed, 3), sentences(count, seed + 1, 6), strict=True)
    return [{"input": prompt, "output": answer} for prompt, answer in texts]


def fm9g_vocab(*words):
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *words]
    return "".join(json.dumps(token, ensure_ascii=False) + "\n" for token in tokens)
