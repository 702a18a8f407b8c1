"""Model folders for `generate`, `chat` and `eval`, and what plain transformers makes of them."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from launcher.api.planning import unchecked_plan
from launcher.config.layers import resolve
from launcher.data.tokenizers.base import ByteTokenizer, load_tokenizer
from launcher.runs.record import make_folders
from tests.support.files import fm9g_vocab, write
from tests.support.tiny_models import tiny_model
from tests.support.training import small_flags, train

TEMPLATE = (
    "{% for message in messages %}<{{ message.role[0] }}> {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<a>{% endif %}"
)


def model_folder(name, model_type="llama", template=None, words=(), seed=0, **changes):
    """With a tokenizer of bytes, and of `words` besides."""
    tiny_model(model_type, seed, vocab_size=259 + len(words), **changes).save_pretrained(name)
    tokenizer = load_tokenizer(str(write("vocab.txt", fm9g_vocab(*words)))) if words else ByteTokenizer()
    tokenizer.save(Path(name))
    if template:
        write(Path(name, "chat_template.jinja"), template)
    return name


def recorded_run(run="run", **flags):
    """Trained, and with the record by which commands find it."""
    train(run, **flags)
    plan = unchecked_plan(resolve(small_flags(run, **flags)))
    make_folders(plan.paths)
    plan.record()
    return run


def exchange(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


class Plain:
    def __init__(self, folder):
        self.model = AutoModelForCausalLM.from_pretrained(folder).eval()
        self.tokenizer = AutoTokenizer.from_pretrained(folder)

    def ids(self, prompt):
        """Of a text, or of messages."""
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt)
        return self.tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]

    def answer(self, prompt, max_new_tokens, **sampling):
        ids = self.ids(prompt)
        output = self.model.generate(torch.tensor([ids]), max_new_tokens=max_new_tokens, **sampling)
        new_ids = [id for id in output[0, len(ids) :].tolist() if id != self.tokenizer.eos_token_id]
        return self.tokenizer.decode(new_ids)

    @torch.no_grad()
    def loss(self, prompts_and_answers):
        total = count = 0
        for prompt, answer in prompts_and_answers:
            ids = self.ids(prompt)
            targets = [*self.tokenizer.encode(answer, add_special_tokens=False), self.tokenizer.eos_token_id]
            output = self.model(torch.tensor([ids + targets]), labels=torch.tensor([[-100] * len(ids) + targets]))
            total += output.loss.item() * len(targets)
            count += len(targets)
        return total / count
