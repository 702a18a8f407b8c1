"""A conversation's examples as ids: each prompt's own, as at inference, and then its answer's."""

from collections.abc import Iterator, Sequence

from launcher.data.chat.end_marks import EndMark
from launcher.data.chat.examples import ChatExample, Span
from launcher.data.chat.format import chat_format
from launcher.data.chat.pieces import PieceEncoder
from launcher.data.sources.conversations import Conversation, Message
from launcher.data.tokenizers.base import Tokenizer
from launcher.data.tokenizers.encode import Document


def encode_chats(examples: Sequence[ChatExample], encoder: PieceEncoder) -> list[list[Document]]:
    """For each example, the documents that it becomes: nearly always one. The encoder's tokenizer is exported.

    No token spans an end mark, so each turn is encoded from the mark before it, both with and without its answer.
    """
    texts = [text for example in examples for text in _turn_texts(example)]
    encoded = iter(encoder.encode(texts))
    return [list(_documents(example, encoded, encoder.tokenizer)) for example in examples]


def encode_question(question: str, tokenizer: Tokenizer, history: Sequence[Message] = ()) -> list[int]:
    """The ids of `history` and a user's turn, up to where the answer starts."""
    format = chat_format(tokenizer, has_tools=False)
    prompt = format.dialect.render(Conversation([*history, Message("user", question)]))
    return [int(id) for id in format.tokenizer.encode([prompt])[0]]


def _turn_texts(example: ChatExample) -> Iterator[tuple[str, EndMark]]:
    start = 0
    for answer in example.answers:
        yield example.text[start : answer.start], answer.end
        yield example.text[start : answer.stop + len(answer.end.text)], answer.end
        start = answer.stop


def _documents(example: ChatExample, encoded: Iterator[list[int]], tokenizer: Tokenizer) -> Iterator[Document]:
    stretches: Document = []
    through_last_answer = 0
    for number, answer in enumerate(example.answers):
        earlier_mark = 1 if number else 0
        prompt = next(encoded)[earlier_mark:]
        turn = next(encoded)[earlier_mark:]
        if turn[: len(prompt)] == prompt:
            written = turn[len(prompt) :] if answer.end.text else [*turn[len(prompt) :], answer.end.id]
            stretches += [(prompt, False), (written, True)]
            through_last_answer = len(stretches)
        else:
            # A token spans the prompt's end. The model is given the prompt's own tokens, and later prompts the others.
            context: Document = [(ids, False) for ids, _ in stretches]
            yield [*context, (prompt, False), (_written_alone(example, answer, tokenizer), True)]
            stretches.append((turn, False))
    if through_last_answer:
        # An abridged one has to stay too long for a row, as the answers that it lacks would make it.
        yield stretches if example.is_abridged else stretches[:through_last_answer]


def _written_alone(example: ChatExample, answer: Span, tokenizer: Tokenizer) -> list[int]:
    return [*tokenizer.encode_continuation(example.text[answer.start : answer.stop]), answer.end.id]
