"""A chat template, rendered by transformers' own code and with the variables that `apply_chat_template` gives it."""

from dataclasses import dataclass

import jinja2

from launcher.data.sources.columns import UnusableRecordError
from launcher.data.tokenizers.base import Tokenizer
from launcher.data.tokenizers.templates import DEFAULT, FOR_TOOLS, Templates
from launcher.errors import InputError, first_line
from launcher.storage import JsonObject

OTHER_TEMPLATE = "name another template with --chat_template"

# For a tokenizer that has none. It goes into the export, so that inference has what was trained.
PLAIN_TEMPLATE = """\
{%- if tools %}{{ 'Tools: ' ~ tools | tojson ~ '\\n' }}{% endif %}
{%- for message in messages %}
    {%- if not loop.first and loop.previtem.role == 'assistant' %}{{ '\\n' }}{% endif %}
    {%- if message.role == 'assistant' %}
        {{- 'Assistant:' }}
        {%- if message.reasoning_content %}{{ '<think>' ~ message.reasoning_content ~ '</think>' }}{% endif %}
        {{- message.content or '' }}
        {%- for call in message.tool_calls or [] %}
            {{- '<tool_call>' ~ call.function | tojson ~ '</tool_call>' }}
        {%- endfor %}
        {{- eos_token }}
    {%- else %}
        {{- {'user': 'Human: ', 'tool': 'Observation: '}.get(message.role, '') ~ message.content ~ '\\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '\\nAssistant:' if messages and messages[-1].role == 'assistant' else 'Assistant:' }}
{%- endif %}
"""


class TemplateRefusalError(UnusableRecordError):
    """The template raised an error of its own."""


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    special_tokens: dict[str, str]

    def render(
        self, messages: list[JsonObject], *, prompt: bool, tools: list[JsonObject] | None, arguments: JsonObject
    ) -> str:
        """With `prompt`, up to where the next answer starts."""
        # Not the tokenizer's method: a worker would have to load the tokenizer again, and torch with it.
        from transformers.utils.chat_template_utils import render_jinja_template

        variables: JsonObject = {**self.special_tokens, **arguments, "tools": tools}
        try:
            (text,), _ = render_jinja_template(
                [messages], chat_template=self.source, add_generation_prompt=prompt, **variables
            )
        except jinja2.TemplateSyntaxError as error:
            problem = f"Line {error.lineno} of the chat template is not valid Jinja: {first_line(error)}"
            raise InputError(problem, f"Mend it, or {OTHER_TEMPLATE}.") from None
        except Exception as error:  # A template is a program, and may raise anything.
            problem = f"the chat template refuses it ({first_line(error)}); change the record, or {OTHER_TEMPLATE}"
            raise TemplateRefusalError(problem) from None
        return str(text)


def trained_templates(tokenizer: Tokenizer) -> Templates:
    """Those with which conversations are laid out."""
    if tokenizer.chat_templates:
        return tokenizer.chat_templates
    if tokenizer.opening == [tokenizer.bos]:
        return {DEFAULT: "{{- bos_token }}\n" + PLAIN_TEMPLATE}
    opening = tokenizer.decode(tokenizer.opening)
    return {DEFAULT: (f"{{{{- {opening!r} }}}}\n" if opening else "") + PLAIN_TEMPLATE}


def template_of(tokenizer: Tokenizer, has_tools: bool) -> ChatTemplate:
    """Of several, the one that transformers would choose."""
    templates = trained_templates(tokenizer)
    name = FOR_TOOLS if has_tools and FOR_TOOLS in templates else DEFAULT
    if name not in templates:
        problem = f"None of the chat templates ({', '.join(templates)}) is named {DEFAULT}."
        raise InputError(problem, "Name one template's file with --chat_template.")
    return ChatTemplate(templates[name], tokenizer.special_tokens)
