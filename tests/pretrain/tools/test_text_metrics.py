import pytest

from launcher.pretrain.tools.text_metrics import rouge_l


def test_rouge_counts_chinese():
    assert rouge_l(["今天下雨"], ["今天下雪"]) == pytest.approx(75)
