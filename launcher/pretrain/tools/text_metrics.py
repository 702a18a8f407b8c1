"""ROUGE-L and BLEU, from their standard libraries. Both run from 0 to 100."""

import re
from types import SimpleNamespace

import sacrebleu
from rouge_score import rouge_scorer

HAN = r"[\u3400-\u9fff]"


def rouge_and_bleu(answers: list[str], references: list[str]) -> dict[str, float]:
    # rouge_score's own tokenizer drops all that is not ASCII, so Chinese would always score 0.
    words = SimpleNamespace(tokenize=lambda text: re.findall(rf"{HAN}|(?:(?!{HAN})[^\W_])+", text.lower()))
    scorer = rouge_scorer.RougeScorer(["rougeL"], tokenizer=words)
    rouge = [
        scorer.score(reference, answer)["rougeL"].fmeasure
        for reference, answer in zip(references, answers, strict=True)
    ]
    is_chinese = any(re.search(HAN, reference) for reference in references)
    bleu = sacrebleu.corpus_bleu(answers, [references], tokenize="zh" if is_chinese else "13a")
    return {"rouge_l": 100 * sum(rouge) / len(rouge), "bleu": bleu.score}
