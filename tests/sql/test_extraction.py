import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollmill import extract_sql

QUERY = "SELECT name\nFROM item\nWHERE note = 'mysql'"
WRAPPINGS = {
    "bare": "{}",
    "padded": "\n  {}\n\n",
    "fence": "```sql\n{}\n```",
    "fence in capitals": "```SQL\n{}\n```",
    "fence tagged sqlite": "Here:\r\n```sqlite\r\n{}\r\n```\r\nDone.",
    "fence of another tag": "```text\n{}\n```",
    "fence without a tag": "```\n{}\n```",
    "fence on one line": "```sql {} ```",
    "fence touching the query": "```{}```",
    "tag touching the query": "```sql{}```",
    "apostrophes around the fence": "Here's the users' 'best': ```sql {} ``` It's 'fine'.",
    "tildes": "~~~sql\n{}\n~~~",
    "fence never closed": "```sql\n{}",
    "fence opened by the prompt": "{}\n```\nThat lists them.",
    "last of several fences": "```sql\nSELECT 1\n```\nBetter:\n```sql\n{}\n```",
    "empty last fence": "```sql\n{}\n```\nOnce more:\n```sql\n",
    "output after the query": "```sql\n{}\n```\nIt prints:\n```\nbolt\n```",
    "index advice after": "```sql\n{}\n```\nFaster with:\n```sql\nCREATE INDEX i ON item(note)\n```",
    "other language first": "```python\nprint(1)\n```\n```sql\n{}\n```",
    "fence mentioned first": "I will use a ```sql block.\n```sql\n{}\n```",
    "label and fence": "```sql\nSELECT 1\n```\nFinal SQL query:\n```\n{}\n```\nNot:\n```sql\nSELECT 2\n```",
    "bold label": "**Final SQL Query:** {}",
    "label in a plan": "I will write the Final SQL query: below.\nFinal SQL query: {}\n\nThat is all there.",
    "label with nothing after it": "```sql\n{}\n```\nFinal SQL query:",
    "answer tag": "```sql\nSELECT 1\n```<answer>{}</answer>",
    "fence in an answer tag": "<answer>\nThis one:\n```sql\n{}\n```\n</answer>",
    "sql tag": "Use <sql> tags. <SQL>{}</SQL>",
    "nested tags": "<answer><sql>{}</sql></answer>",
    "tag cut by a stop string": "<answer>{}",
    "after thinking": "<think>```sql\nSELECT 1\n```</think>\n\n{}",
    "thinking opened by the prompt": "Maybe <answer>SELECT 1</answer>.\n</think>\n{}",
    "two thoughts": "SELECT 1</think><think>SELECT 2</think>```sql\n{}\n```",
    "answer in a thought never closed": "<think>Easy. <answer>{}</answer>",
    "steps before": "Stage 1: Plan\nSelect the name here.\nSELECT the rows we need\n\nStage 2: Write\n{}",
    "after a colon": "The query is: {}",
    "sentence after": "{}\nThis returns every matching name.",
    "heading after": "{}\n\n### Explanation\n- It filters.",
    "label after": "{}\nExplanation: it filters.",
    "sentence opening with a keyword": "{}\n\nIn this query we filter rows.",
    "end of turn": "{}<|im_end|>",
}


@pytest.mark.parametrize("wrapping", WRAPPINGS.values(), ids=WRAPPINGS)
def test_the_query_is_found_and_left_as_written(wrapping):
    assert extract_sql(wrapping.format(QUERY)) == QUERY


@pytest.mark.parametrize(
    "sql",
    [
        "-- the dearest\nSELECT name -- only this\nFROM item /* all */ ORDER BY price DESC;",
        "/* one */\nWITH top AS (\n  SELECT 1\n),\n\n-- step 2\nrest(n) AS (SELECT 2)\n\nSELECT * FROM top",
        "SELECT a\n\nFROM t\n\nUNION\n\nSELECT b\nFROM u",
        "select\n  first_name given,\n  t.age\nfrom\n  person t\nwhere\n  t.age > 1.5",
        "Select name From item Where id In (Select 1)",
        "SELECT `Free Meals (K-12)` FROM `school list`",
        "SELECT 'a;b', 'It''s. Fine: yes\n\nReally it is.'",
        "SELECT 1 FROM page WHERE body LIKE '%</think>%' OR body = '```' OR body = '<sql>'",
        "SELECT 1 FROM page WHERE body IN ('use ``` here', 'it''s a <think> tag', 'Final SQL: SELECT 2')",
        "WITH top AS (SELECT 1)\n-- Final SQL query:\nSELECT * FROM top",
        "SELECT an.name FROM animal an",
        "SELECT 1; DROP TABLE item;",
        "DROP TABLE item",
    ],
)
@pytest.mark.parametrize("wrapping", ["{}", "```sql\n{}\n```", "```{}```", "<answer>{}</answer>"])
def test_awkward_queries_survive(wrapping, sql):
    assert extract_sql(wrapping.format(sql)) == sql


@pytest.mark.parametrize(
    ("reply", "sql"),
    [
        ("Run `SELECT id FROM item` to see.", "SELECT id FROM item"),
        ("You can use SELECT id FROM item. It is quick.", "SELECT id FROM item"),
        ("SELECT 1; That is all.", "SELECT 1;"),
        ("SELECT 1;\nSELECT 1;\nSELECT", "SELECT 1;"),
        ("First:\nSELECT 1;\nNo, rather:\nSELECT 2;", "SELECT 2;"),
        ("```sql\nSELECT (1);\n-- Final SQL query:\nSELECT 2\n```", "SELECT 2"),
        ("```sql\nSELEC 1\n```", "SELEC 1"),
        ('{"thought": "select one", "input": {"sql": "SELECT \\"a\\"\\nFROM t"}}', 'SELECT "a"\nFROM t'),
        ('```json\n{"SQL": "SELECT 1"}\n```', "SELECT 1"),
        ('<tool_call>{"name": "run", "arguments": {"query": "SELECT 1"}}</tool_call>', "SELECT 1"),
    ],
)
def test_other_shapes(reply, sql):
    assert extract_sql(reply) == sql


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "I cannot answer that.",
        "Select the oldest singer from the table.",
        "With this schema, there is no way to tell.",
        "You need a `SELECT` and a SELECT statement that reads from it.",
        "```sql\n-- nothing yet\n```",
        "```python\nprint(1)\n```",
        "<think>It could be\nSELECT 1;\nbut wait, perhaps",
        "<think>It could be\nSELECT 1;\nbut wait</think>\n\n",
        "<think>SELECT 1;</think>The query counts the owners and",
        '{"action": "describe", "input": {"table": "item"}}',
    ],
)
def test_a_reply_without_an_answer(reply):
    assert extract_sql(reply) is None


PIECES = "```|```sql\n|`|<think>|</think>|<answer>|</answer>|<sql>|Final SQL query:|"
PIECES += "SELECT |WITH a AS (|'|;|\n| |--|/*|{|:|x|."


@given(st.lists(st.sampled_from(PIECES.split("|")) | st.text(max_size=3), max_size=25).map("".join))
def test_any_reply_gives_a_piece_of_itself_or_nothing(reply):
    sql = extract_sql(reply)
    assert sql is None or (sql and sql == sql.strip() and sql in reply)


@given(st.text(st.characters(exclude_characters="`<~:")), st.sampled_from(list(WRAPPINGS.values())))
def test_a_literal_reaches_the_database_unchanged(text, wrapping):
    sql = "SELECT '{}' FROM item".format(text.replace("'", "''"))
    assert extract_sql(wrapping.format(sql)) == sql


def test_real_replies_give_the_sources_query_or_differ_in_a_known_way(shared_data):
    def squeezed(sql):
        return "".join((sql or "").split()).rstrip(";")

    with (shared_data / "responses.jsonl").open() as lines:
        rows = list(map(json.loads, lines))
    agreeing = 0
    for row in rows:
        ours, theirs = squeezed(extract_sql(row["response"])), squeezed(row["source_extracted_sql"])
        answer = row["response"].rpartition("</think>")[2]
        if ours == theirs:
            agreeing += 1
        elif not ours:  # the source took a draft from the reasoning
            assert "<think>" in answer or "SELECT" not in answer, row["id"]
        elif "json" in row["style"]:
            assert ours in squeezed(json.loads(answer)["action_input"]["sql"]), row["id"]
        elif "```" in answer:  # the source took an earlier block, or none
            assert ours == squeezed(answer.split("```sql")[-1].partition("```")[0]), row["id"]
        else:  # the source kept one line, or a comment at the end
            assert squeezed(answer).removeprefix(ours)[:2] in ("", "--"), row["id"]
    assert agreeing > len(rows) / 2


def test_a_full_stop_after_a_decimal_ends_the_query():
    sql = "SELECT name FROM item WHERE price > 2.5"
    assert extract_sql(f"{sql}. That is all.") == sql
