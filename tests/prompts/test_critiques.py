import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmill.prompts.replies import parse_reply, read_critique

TAGS = ("select", "condition", "join", "order")


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [
        ("SELECT.\nAll fine.\nConclude: correct.", "correct"),
        ("CONDITION.\nThe correct filter is missing.\nConclude: incorrect.", "incorrect"),
        ("**Conclusion:** Incorrect", "incorrect"),
        ("Conclude: incorrect. On second thoughts... Conclude: correct.", "correct"),
        ("<think>Conclude: incorrect.</think>Conclude: correct.", "correct"),
        ("<think>Maybe I should conclude: incorrect, but", None),
        ("The query is not correct.", "incorrect"),
        ("Let me check whether the SQL query is correct", None),
        ("The query is correctly formatted but", None),
        ('End with "Conclude: correct." or "Conclude: incorrect."', None),
        ("", None),
    ],
)
def test_verdicts(reply, verdict):
    assert read_critique(parse_reply(reply).content, TAGS)[0] == verdict


def test_one_incorrect_section_decides_and_an_open_one_is_kept():
    reply = "<select>Conclude: correct.</select><CONDITION>Conclude: incorrect.<join>None</join><order>Cut o"
    verdict, sections = read_critique(reply, TAGS)
    assert verdict == "incorrect"
    assert [(section.name, section.verdict) for section in sections] == [
        ("select", "correct"),
        ("condition", "incorrect"),
        ("join", None),
        ("order", None),
    ]
    assert sections[-1].text == "Cut o"


PIECES = ["<select>", "</select>", "<JOIN>", "<think>", "</think>", "Conclude: ", "in", "correct", "\n", "<"]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3)).map("".join))
def test_sections_are_parts_of_the_reply_and_a_verdict_needs_its_word(reply):
    verdict, sections = read_critique(reply, TAGS)
    assert all(section.text in reply for section in sections)
    assert verdict is None or "correct" in reply


def test_the_tags_are_the_stages_own():
    reply = "<safety>Conclude: incorrect.</safety><join>Conclude: correct."
    verdict, sections = read_critique(reply, ["Safety"])
    assert (verdict, [section.name for section in sections]) == ("incorrect", ["Safety"])
    assert read_critique(reply, []) == ("correct", [])
