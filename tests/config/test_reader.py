import json
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st

import launcher
from launcher.config.fields import SettingsGroup, setting, specs_of
from launcher.config.job import TrainJob
from launcher.config.layers import resolve
from launcher.config.locate import BUNDLED, TRAIN
from launcher.config.loose_json import plain
from launcher.config.reader import read_config, read_section
from launcher.config.settings import SPECS, Settings, StoredSettings
from launcher.config.values import as_text, parse_value
from launcher.errors import InputError
from launcher.units import parse_mebibytes, parse_time_limit
from tests.support.files import FIXTURES, write

LOOSE = """// a comment, with "quotes"
{'PreTrain': {  # another
  "Train-Iters": 2e4, /* and
  a third */ batch_size: "8", "max_length": 512.0,
  "save": "false", "async_save": True, "resume_ckpt": null, "warmup_iters": "",
  "model_unique": 2.40, "exp_group": "größe // 1#", "lr_scheduler": " Linear",
},}
"""
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=4),
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_config_is_read_as_people_save_it(encoding, line_end):
    write("x.json", LOOSE.replace("größe", "für Größen à é").replace("\n", line_end).encode(encoding))
    settings = resolve({"config": "x.json"})
    assert {key: one.value for key, one in settings.given.items() if one.source == "file"} == {
        "train_iters": 20000,
        "batch_size": 8,
        "max_length": 512,
        "save": False,
        "async_save": True,
        "model_unique": "2.40",
        "exp_group": "für Größen à é // 1#",
        "lr_scheduler": "linear",
    }
    assert settings["save"].where == "x.json:5"


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("训练数据", "gb18030"),
        ("学习率", "gb18030"),
        ("数据", "gb18030"),
        ("实验一", "gb18030"),
        ("模型配置，不要修改", "gb18030"),
        ("中文/预训练.jsonl", "gb18030"),
        ("café", "cp1252"),
        ("Größe", "cp1252"),
        ("año – 2", "cp1252"),
        ("학습 데이터입니다", "cp949"),
        ("学習データです", "cp932"),
    ],
)
def test_a_legacy_encoding_is_read_with_a_warning_that_shows_the_guess(dry, text, encoding):
    write("x.json", f'{{"pretrain": {{\n"exp_group": "{text}"}}}}'.encode(encoding))
    plan = dry("--config=x.json")
    assert plan["settings"]["exp_group"]["value"] == text
    (warning,) = (one for one in plan["warnings"] if "UTF-8" in one)
    assert all(words in warning for words in ("x.json", encoding, "line 2", text))


def test_an_encoding_that_is_not_known_is_never_misread_silently():
    path = write("x.json", '["обучение на данных"]'.encode("cp1251"))
    assert "save it as UTF-8" in read_config(path)[1][0]
    with pytest.raises(InputError, match="not a text file"):
        read_config(write("x.json", bytes(range(256))))


@given(json_values, st.booleans())
def test_strict_json_reads_as_the_standard_library_reads_it(value, ascii_only):
    text = json.dumps(["padding, so that the encoding is plain", value], ensure_ascii=ascii_only, indent=1)
    assert plain(read_config(write("x.json", text))[0]) == json.loads(text)


@given(st.text("{}[],:\"'\\/*#1e.-_ \nalr\0é", max_size=30) | st.binary(max_size=30))
def test_any_file_gives_settings_or_a_plain_error(content):
    write("x.json", content)
    try:
        assert isinstance(resolve({"config": "x.json"}), Settings)
    except InputError as error:
        assert "x.json" in error.message


@given(st.sampled_from(sorted(SPECS)), json_values | st.text("0123456789e.+-_, "))
def test_any_value_is_refused_or_survives_text_storage_and_pydantic(key, raw):
    try:
        value = parse_value(SPECS[key], raw, "here")
    except InputError as error:
        assert key in error.message
        return
    if not SPECS[key].is_list:
        assert parse_value(SPECS[key], as_text(value), "here") == value
    settings = Settings().derive("test", **{key: value})
    stored = json.loads(json.dumps(settings.to_stored().to_json()))
    assert Settings.from_stored(StoredSettings.model_validate(stored), launcher.__version__) == settings
    groups = (settings.names, settings.entry, settings.machines, settings.scheduler, settings.recovery)
    in_groups = [group.to_values() for group in (*groups, TrainJob.from_values(settings.values))]
    assert [values[key] for values in in_groups if key in values] == [value]


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 5400),
        ("5:30", 330),
        ("1:30:00", 5400),
        ("2-12", 216000),
        ("1-0:30", 88200),
        ("1d12h", 129600),
        ("1.5h", 5400),
    ],
)
def test_time_limits_mean_what_they_mean_to_slurm(text, seconds):
    assert parse_time_limit(text) == seconds


def test_sizes():
    assert list(map(parse_mebibytes, ["500", "2G", "1.5 GiB", "1tb"])) == [500, 2048, 1536, 2**20]


class LaterSettings(SettingsGroup):
    batch_size: int = setting(1, "As released.")
    optimizer: Literal["adamw", "muon"] = setting("adamw", "From a later release.", added=True)


@pytest.mark.parametrize(
    ("content", "words"), [({"optimizer": "adam"}, "cannot be 'adam'"), ({"optimiser": "x"}, "Did you mean optimizer")]
)
def test_an_old_configs_own_key_does_not_become_an_error_when_a_setting_takes_its_name(content, words):
    section = read_section(specs_of(LaterSettings), read_config(write("x.json", content))[0])
    assert section.values == {}
    assert [words in warning and "ignored" in warning for warning in section.warnings] == [True]


@pytest.mark.parametrize("content", [{"batch_size": "many"}, {"batch_sise": 2}])
def test_the_same_slips_in_a_released_setting_are_errors(content):
    with pytest.raises(InputError, match="batch_size"):
        read_section(specs_of(LaterSettings), read_config(write("x.json", content))[0])


def test_every_setting_that_the_first_release_lacked_is_marked_as_added():
    record = json.loads((FIXTURES / "format-1/lab/data/checkpoints/logs/tuned/run.json").read_text())
    assert [key for key, spec in SPECS.items() if not spec.added] == list(record["settings"])


@pytest.mark.parametrize(
    ("encoding", "name"),
    [*(("gbk", name) for name in ("数据", "训练数据", "语料", "中文")), ("cp1252", "données"), ("cp1252", "Größe")],
)
def test_a_single_word_in_a_legacy_encoding_is_read_as_the_first_release_read_it(encoding, name):
    text = (BUNDLED / TRAIN / "tiny.json").read_text().replace("{", f'{{\n"data": "{name}/a.jsonl",', 1)
    content, (warning,) = read_config(write("a.json", text.encode(encoding)))
    assert (content["data"], name in warning) == (f"{name}/a.jsonl", True)
