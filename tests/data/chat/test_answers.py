import pytest

from launcher.errors import InputError
from tests.support.chats import SIMPLE, TOOLS, answer, call, exchanges, hf_tokenizer, result, shown, user

PROMPT = "{{ '<say>' if add_generation_prompt }}"
WITH_THOUGHTS = (
    "{% for m in messages %}{% if m.role == 'assistant' %}<say><think>{{ m.reasoning_content }}</think>"
    "{% else %}<ask>{% endif %}{{ m.content }}<done>{% endfor %}"
)
STRIPS_THOUGHTS = (
    "{% for m in messages %}{% if m.role == 'assistant' %}<say>{{ m.content.rpartition('</think>')[2] }}<done>"
    "{% else %}<ask>{{ m.content }}{% endif %}{% endfor %}{{ '<say><think>' if add_generation_prompt }}"
)
MOVES_SYSTEM = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
    "<ask>{{ messages[0].content ~ ' ' if loop.last and messages[0].role == 'system' }}{{ m.content }}<say>"
    "{% else %}{{ m.content }}<done>{% endif %}{% endfor %}"
)
WITH_CALLS = (
    "{% for tool in tools or [] %}<sys>{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}{{ '<say>' if m.role == 'assistant' else '<ask>' }}{{ m.content }}"
    "{% for one in m.tool_calls %}{{ one.function.name }}{{ ARGUMENTS }}{% endfor %}<done>{% endfor %}" + PROMPT
)
AS_OBJECT = WITH_CALLS.replace("ARGUMENTS", "one.function.arguments | tojson")
SYSTEM = {"role": "system", "content": "Be brief."}


def chat(template, *messages, **fields):
    return shown([{"messages": list(messages), **fields}], hf_tokenizer(template))


@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "reasoning"])
def test_reasoning_bears_loss_as_the_template_writes_it(key):
    assert chat(WITH_THOUGHTS + PROMPT, user("6 x 7?"), answer("42", **{key: "Six sevens."})) == [
        "<ask>6 x 7?<done><say>[<think>Six sevens.</think>42<done>]"
    ]


@pytest.mark.parametrize(
    ("said", "written"),
    [
        (answer("<think>Six sevens.</think>42"), "Six sevens.</think>42"),
        (answer("Six sevens.</think>\n\n42"), "Six sevens.</think>\n\n42"),
        (answer("42", reasoning_content="Six sevens."), "Six sevens.</think>42"),
        (answer("42"), "</think>42"),
    ],
)
def test_a_thought_that_the_template_strips_is_put_back_and_closed(said, written):
    assert chat(STRIPS_THOUGHTS, user("6 x 7?"), said) == [f"<ask>6 x 7?<say><think>[{written}<done>]"]


def test_a_thought_in_the_content_does_not_follow_an_empty_one():
    assert chat(WITH_THOUGHTS + PROMPT, user("q"), answer("<think>Hm.</think>a")) == [
        "<ask>q<done><say>[<think>Hm.</think>a<done>]"
    ]


def test_a_thought_in_the_content_gets_the_templates_own_marks():
    template = SIMPLE.replace("{{ m.content }}", "{{ '(' ~ m.thinking ~ ')' if m.thinking }}{{ m.content }}")
    assert chat(template, user("q"), answer("<think>Hm.</think>42")) == ["<ask>q<done><say>[(Hm.)42<done>]"]


def test_calls_under_a_key_that_only_the_template_knows_are_trained():
    template = SIMPLE.replace("{{ m.content }}", "{{ m.content }}{{ m.function_calls }}")
    assert chat(template, user("q"), answer("", function_calls="f()")) == ["<ask>q<done><say>[f()<done>]"]


def test_an_answer_in_whose_midst_the_model_would_stop_is_refused():
    with pytest.raises(InputError, match="message 2: the answer holds <done>"):
        chat(SIMPLE, user("q"), answer("The mark <done> ends a turn."))


def test_an_answer_whose_word_is_in_the_question_under_a_template_that_moves_the_system_text():
    assert chat(MOVES_SYSTEM, SYSTEM, user("Is it sweet or sour?"), answer("sweet"), user("Why?"), answer("Why?")) == [
        "<ask>Be brief. Is it sweet or sour?<say>[sweet<done>]",
        "<ask>Is it sweet or sour?<say>sweet<done><ask>Be brief. Why?<say>[Why?<done>]",
    ]


@pytest.mark.parametrize(
    "mark", [{"weight": 0}, {"loss": False}, {"loss_weight": 0.0}, {"train": False}, {"loss_mask": 0}, {"masked": True}]
)
def test_a_marked_answer_is_context(mark):
    assert chat(
        SIMPLE, user("q"), answer("bad", **mark), user("r"), answer("good"), user("s"), answer("x", **mark)
    ) == ["<ask>q<done><say>bad<done><ask>r<done><say>[good<done>]"]


@pytest.mark.parametrize("template", [AS_OBJECT, WITH_CALLS.replace("ARGUMENTS", "one.function.arguments")])
@pytest.mark.parametrize("arguments", [{"city": "Oslo"}, '{"city": "Oslo"}'])
def test_arguments_are_json_once_however_record_and_template_have_them(template, arguments):
    asked = answer(None, tool_calls=[{"function": {"name": "forecast", "arguments": arguments}}])
    assert chat(template, user("q"), asked, result("9"), answer("a")) == [
        '<ask>q<done><say>[forecast{"city": "Oslo"}<done>]<ask>9<done><say>[a<done>]'
    ]


def test_template_arguments_reach_the_template():
    template = "{{ mood }}" + SIMPLE
    assert chat(template, user("q"), answer("a"), chat_template_kwargs={"mood": "calm"}) == [
        "calm<ask>q<done><say>[a<done>]"
    ]


def test_eos_is_added_where_the_template_writes_no_end_mark():
    template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}\n{% endfor %}{{ 'a:' if add_generation_prompt }}"
    assert chat(template, user("q"), answer("x"), user("r"), answer("y")) == [
        "u:q\na:[x<eos>]",
        "u:q\na:x\nu:r\na:[y<eos>]",
    ]


@pytest.mark.parametrize("saved", ["x<done>", "x<eos>\n", "x<done><eos>"])
def test_an_end_mark_in_the_answer_stands_once(saved):
    assert chat(SIMPLE, user("q"), answer(saved)) == ["<ask>q<done><say>[x<done>]"]


def test_a_token_that_spans_the_prompts_end_is_not_trained():
    """Inference gives the model the prompt's space as a token, and later prompts have " a" as one."""
    template = SIMPLE.replace("'<say>'", "'<say> '")
    assert chat(template, user("q"), answer("apple"), user("r"), answer("pear")) == [
        "<ask>q<done><say> [apple<done>]",
        "<ask>q<done><say> apple<done><ask>r<done><say> [pear<done>]",
    ]


def test_a_greeting_that_the_template_has_no_prompt_for_is_context():
    template = "{{ messages[0].role[0] }}" + SIMPLE
    assert chat(template, answer("hi"), user("q"), answer("x")) == ["a<say>hi<done><ask>q<done><say>[x<done>]"]


def test_stage_pt_learns_the_conversation_once():
    record = {"messages": [SYSTEM, *exchanges(2)]}
    assert shown([record], hf_tokenizer(MOVES_SYSTEM), stage="pt") == [
        "<ask>[question 0?<say>answer 0.<done><ask>Be brief. question 1?<say>answer 1.<done>]"
    ]


NO_SYSTEM = SIMPLE.replace("in messages", "in messages if m.role != 'system'")
FIRST_SYSTEM = SIMPLE.replace(
    "in messages", "in messages[:1] + messages[1:] | rejectattr('role', 'eq', 'system') | list"
)
CALLS = answer("", tool_calls=[call("Oslo"), call("Lima", 2)])


@pytest.mark.parametrize(
    ("template", "messages", "fields", "said"),
    [
        (SIMPLE, exchanges(1), {"tools": TOOLS}, "no place for tools"),
        (SIMPLE, exchanges(1), {"available_tools": TOOLS}, "no place for tools"),
        (SIMPLE, [user("q"), answer("", function_calls="f()")], {}, "message 2: .* does not read function_calls"),
        (SIMPLE, [SYSTEM | {"functions": "[f]"}, *exchanges(1)], {}, "message 1: .* does not read functions"),
        (STRIPS_THOUGHTS, [user("q"), answer("Use <think> and </think> tags.")], {}, "remove the </think> in it"),
        (SIMPLE, exchanges(1), {"documents": [{"text": "x"}]}, "no place for documents"),
        (SIMPLE, [user("q"), CALLS], {}, "message 2: the chat template has no place for tool_calls"),
        (AS_OBJECT.replace("in m.tool_calls", "in (m.tool_calls or [])[:1]"), [user("q"), CALLS], {}, "several tool_"),
        (NO_SYSTEM, [SYSTEM, *exchanges(1)], {}, "message 1: the chat template has no place for a system"),
        (FIRST_SYSTEM, [*exchanges(1), SYSTEM, *exchanges(1)], {}, "message 3: .* that is not the first"),
        (SIMPLE, [*exchanges(1), user("q"), answer("x", thinking="Hm.")], {}, "message 4: .* leaves out its reasoning"),
        (SIMPLE.replace("m.content", "m.content[:8]"), [user("q"), answer("a long answer")], {}, "a part of it"),
        ("{{ raise_exception('No talk.') }}", exchanges(1), {}, r"message 2: the chat template refuses it \(No talk"),
        (
            WITH_THOUGHTS + "{{ '<say><think></think>' if add_generation_prompt }}",
            [user("q"), answer("x", thinking="Hm.")],
            {},
            "message 2: .*enable_thinking",
        ),
    ],
)
def test_what_the_template_cannot_hold_is_refused_with_the_turn_and_the_way_out(template, messages, fields, said):
    with pytest.raises(InputError, match=f"chats.jsonl:1: .*{said}.*--chat_template"):
        chat(template, *messages, **fields)


def test_a_template_that_is_no_jinja_is_refused_as_a_whole():
    with pytest.raises(InputError, match="Line 2 of the chat template is not valid Jinja"):
        shown([{"messages": exchanges(1)}], hf_tokenizer("{{ 1 }}\n{% for %}"), max_bad_records=5)
