"""An answer's reasoning, where the prompt and the finished conversation do not write it alike."""

from dataclasses import dataclass

from launcher.data.sources.conversations import Message

OPEN, CLOSE = "<think>", "</think>"


@dataclass(frozen=True, slots=True)
class Said:
    """What an answer says, whether its reasoning has a field of its own or stands in the content."""

    reasoning: str
    text: str
    inline: str = ""
    """The content up to its text, tags and all, if the reasoning stands there."""

    @classmethod
    def of(cls, message: Message) -> "Said":
        only_mentions_tags = message.content.lstrip().partition(CLOSE)[0].find(OPEN) > 0
        if message.reasoning or CLOSE not in message.content or only_mentions_tags:
            return cls(message.reasoning.strip(), message.content.strip())
        thought, _, text = message.content.rpartition(CLOSE)
        reasoning = thought.strip().removeprefix(OPEN).strip()
        return cls(reasoning, text.strip(), inline=message.content.removesuffix(text.lstrip()))


def opens_thought(prompt: str) -> bool:
    return prompt.rstrip().endswith(OPEN)


def closes_thought(prompt: str) -> bool:
    return prompt.rstrip().endswith(CLOSE)


def without_opening(text: str) -> str:
    """For a prompt that has opened the thought already."""
    return text.lstrip().removeprefix(OPEN).lstrip() if text.lstrip().startswith(OPEN) else text


def thought_after(prompt: str, said: Said) -> str:
    """The thought as the model writes it after that prompt, up to where its text starts. It may be empty."""
    if not opens_thought(prompt):
        return said.inline or f"{OPEN}\n{said.reasoning}\n{CLOSE}\n\n"
    if said.inline:
        return without_opening(said.inline)
    # Models whose prompt gives the opening tag a line of its own do the same with the closing one.
    return said.reasoning + (f"\n{CLOSE}\n\n" if prompt.endswith("\n") else CLOSE)
