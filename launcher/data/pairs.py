"""An encoder-decoder's examples. In the cache each is one document: the source, with no loss, then the target."""

from collections.abc import Sequence

from launcher.data.sources.columns import UnusableRecordError
from launcher.data.sources.conversations import Conversation
from launcher.data.sources.examples import Example, PromptAndAnswer
from launcher.data.tokenizers.base import Tokenizer
from launcher.data.tokenizers.encode import Document
from launcher.data.tokenizers.framing import frame_of

NAME_THE_COLUMNS = "name their columns with --src_txt and --tgt_txt"


def pair_of(example: Example) -> PromptAndAnswer:
    """Raises UnusableRecordError for what has more to it than a source and a target, or less."""
    if isinstance(example, Conversation):
        is_one_turn = [message.role for message in example.messages] == ["user", "assistant"]
        has_more = any(one.reasoning or one.tool_calls or one.is_context for one in example.messages)
        if not is_one_turn or has_more or example.tools or example.arguments:
            problem = "an encoder-decoder has no place for a system text, earlier turns, reasoning or tools"
            raise UnusableRecordError(f"{problem}; join what it should read into one source")
        example = PromptAndAnswer(*(message.content for message in example.messages))
    if not isinstance(example, PromptAndAnswer) or not example.prompt.strip():
        raise UnusableRecordError(f"an encoder-decoder needs a source and a target; {NAME_THE_COLUMNS}")
    return example


def pair_documents(pairs: Sequence[PromptAndAnswer], tokenizer: Tokenizer) -> list[Document]:
    """Each side with the special tokens that the tokenizer gives it, and the target with an end token in any case."""
    sources = encode_sources([pair.prompt for pair in pairs], tokenizer)
    targets = tokenizer.encode_side([_bare(pair.answer, tokenizer) for pair in pairs], is_target=True)
    ended = (target if tokenizer.eos in target[-2:] else [*target, tokenizer.eos] for target in targets)
    return [[(source, False), (target, True)] for source, target in zip(sources, ended, strict=True)]


def encode_sources(texts: list[str], tokenizer: Tokenizer) -> list[list[int]]:
    return tokenizer.encode_side([_bare(text, tokenizer) for text in texts], is_target=False)


def closing_tokens(tokenizer: Tokenizer) -> int:
    """How many the tokenizer puts after a source. One that is cut keeps them."""
    (whole,) = encode_sources(["a"], tokenizer)
    return whole[::-1].index(tokenizer.encode(["a"])[0][-1])


def _bare(text: str, tokenizer: Tokenizer) -> str:
    """Without a BOS or an EOS that it spells out, since the tokenizer adds its own."""
    frame = frame_of(tokenizer)
    while frame.opens(text):
        text = text.removeprefix(frame.opening_text)
    while frame.ends(text):
        text = text.rstrip().removesuffix(frame.eos_text)
    return text
