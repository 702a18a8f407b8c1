"""ROUGE-L and BLEU, from their standard libraries. Both run from 0 to 100."""

import re
import statistics

import sacrebleu
from rouge_score import rouge_scorer

HAN = r"[\u3400-\u9fff]"
WORD = re.compile(rf"{HAN}|(?:(?!{HAN})[^\W_])+")
"""One Chinese character, or a run of other letters and digits."""


class _WordTokenizer:
    """rouge_score's own drops all that is not ASCII, so Chinese would always score 0."""

    def tokenize(self, text: str) -> list[str]:
        return WORD.findall(text.lower())


def rouge_l(answers: list[str], references: list[str]) -> float:
    """The mean of the answers' F-measures."""
    scorer = rouge_scorer.RougeScorer(["rougeL"], tokenizer=_WordTokenizer())
    scores = [scorer.score(reference, answer) for reference, answer in zip(references, answers, strict=True)]
    return 100 * statistics.fmean(score["rougeL"].fmeasure for score in scores)


def bleu(answers: list[str], references: list[str]) -> float:
    """Of all answers as one corpus."""
    is_chinese = any(re.search(HAN, reference) for reference in references)
    return float(sacrebleu.corpus_bleu(answers, [references], tokenize="zh" if is_chinese else "13a").score)
