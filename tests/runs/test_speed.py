from pathlib import Path

from launcher.runs.speed import SpeedChoices, SpeedRecord
from tests.support.faults import failing

PATH = Path("runs/logs/speed.json")
RECORD = SpeedRecord(conditions="c", steps=9, choices=SpeedChoices(recomputed_blocks=1, compile=False, loss_chunk=256))


def test_keeping_outlasts_a_fault_at_any_of_its_operations():
    Path("runs").mkdir()
    with failing(lambda *_: False) as operations:
        RECORD.keep(PATH)
    assert "os.mkdir" in dict(operations)
    for number in range(1, len(operations) + 1):
        path = Path(f"runs/logs-{number}/speed.json")
        with failing(lambda count, *_, number=number: count == number):
            RECORD.keep(path)
        assert SpeedRecord.read(path) == RECORD


def test_only_a_change_is_written():
    RECORD.keep(PATH)
    with failing(lambda _, event, __: event != "open") as operations:
        RECORD.keep(PATH)
    assert operations == [("open", str(PATH.absolute()))]
    longer = RECORD.model_copy(update={"steps": 10})
    longer.keep(PATH)
    assert SpeedRecord.read(PATH) == longer


def test_damaged_choices_are_named_and_not_used(capfd):
    assert (SpeedRecord.load(PATH), capfd.readouterr().err) == (None, "")
    RECORD.keep(PATH)
    PATH.write_text(PATH.read_text().replace("256", "257"))
    assert SpeedRecord.load(PATH) is None
    assert f"{PATH} is damaged" in capfd.readouterr().err
