import pytest

from tests.support.files import write, write_lines


def test_the_rate_follows_the_targets_of_the_real_rows(fm):
    write_lines("a.jsonl", [{"input": f"{n:09}", "output": "a" * 19} for n in range(60)])
    flags = [
        "lr",
        "--json",
        "--data=a.jsonl",
        "--tokenizer_path=bytes",
        "--max_length=100",
        "--batch_size=5",
        "--n_gpus=8",
    ]
    advice = fm(*flags, "--nnodes=2").json
    # Three examples of 29 positions fit a row, each with 20 targets.
    assert (advice["valid_ratio"], advice["tokens_per_update"]) == (0.6, 8000)
    assert advice["lr"] == pytest.approx(3e-4 * (4800 / 4e6) ** 0.5)
    mistral = fm(*flags, "--nnodes=2", "--model_config", write("m.json", {"model_type": "mistral"})).json
    assert mistral["lr"] == fm(*flags, "--nnodes=2", "--mistral_or_gemma").json["lr"] == pytest.approx(advice["lr"] / 6)
    assert fm(*flags, "--nnodes=2", "--base_lr=1.5e-4").json["lr"] == pytest.approx(advice["lr"] / 2)
    assert "muP" in fm(*flags, "--config=2.4b").err
    assert "rule of thumb" in fm("lr", *flags[2:]).out
