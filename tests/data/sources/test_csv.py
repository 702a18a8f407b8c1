import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.data import as_csv, documents
from tests.support.files import write


@pytest.mark.slow
@given(
    st.lists(
        st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff"), min_size=1), min_size=1, max_size=5
    ),
    st.sampled_from(",;\t|"),
)
def test_csv_and_json_agree_on_any_text(answers, delimiter):
    records = [{"input": f"a prompt in plain words {n}", "output": text} for n, text in enumerate(answers)]
    as_table = documents(write("a.csv", as_csv(records, delimiter=delimiter)), data_encoding="utf-8")
    assert as_table == documents(write("a.json", records))


def test_tsv_without_quoting():
    assert documents(write("a.tsv", 'input\toutput\n"Hi" he said\t"No"\n')) == ['<s>"Hi" he said["No"</s>]']
