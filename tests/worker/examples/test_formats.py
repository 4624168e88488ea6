import csv
import io
import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton_worker.engine.backend import ModelError
from baton_worker.examples import reading
from tests.worker.examples.preparing import chat, prepared, shown

PAIRS = [('Où, "when"?', "Here;\nnow"), ("2+2", "4")]
EXPECTED = [f"<|turn|>user:{prompt}<|stop|>\n<|turn|>assistant:«{answer}<|stop|>»" for prompt, answer in PAIRS]
CHATS = [chat(*pair) for pair in PAIRS]
JSONL = "".join(f"{json.dumps(each, ensure_ascii=False)}\n" for each in CHATS)


def table(header=("prompt", "completion"), pairs=PAIRS, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows([header, *pairs])
    return text.getvalue()


SAME = {
    "jsonl": JSONL,
    "from windows": "\ufeff" + JSONL.replace("\n", "\r\n\r\n") + "\x1a",
    "two files joined": "".join(f"\ufeff{line}" for line in JSONL.splitlines(keepends=True)),
    "array": json.dumps(CHATS),
    "indented array": json.dumps(CHATS, indent=2),
    "indented objects": "\n".join(json.dumps(each, indent=2) for each in CHATS),
    "capitals": JSONL.replace("messages", "Messages").replace("role", "ROLE").replace("user", "User"),
    "parts": [chat(*([{"type": "text", "text": text}] for text in pair)) for pair in PAIRS],
    "pairs": [{"prompt": PAIRS[0][0], "completion": PAIRS[0][1]}, {"question": "2+2", "answer": 4}],
    "pairs of lists": [{"prompt": each["messages"][:1], "completion": each["messages"][1:]} for each in CHATS],
    "pairs of parts": [
        {"prompt": [{"type": "text", "text": p}], "completion": [{"type": "text", "text": a}]} for p, a in PAIRS
    ],
    "alpaca": [{"instruction": prompt, "input": "", "output": answer} for prompt, answer in PAIRS],
    "sharegpt": [{"conversations": [{"from": "human", "value": p}, {"from": "gpt", "value": a}]} for p, a in PAIRS],
    "csv": table(),
    "csv with line feeds": table(lineterminator="\n", quoting=csv.QUOTE_ALL),
    "csv with windows cells": table().replace(";\n", ";\r\n"),
    "semicolons": "\ufeffsep=;\r\n" + table(delimiter=";"),
    "tabs": table([" Input", "OUTPUT "], delimiter="\t"),
    "title and empty rows": "Questions, 2nd draft\r\n,\r\n" + table() + ",\r\n\r\n",
    "header twice": table(pairs=PAIRS[:1]) + table(pairs=PAIRS[1:]),
    "empty columns": table(["", "prompt", "completion", ""], [("", *pair, "") for pair in PAIRS]),
    "chats in cells": table(["messages"], [[json.dumps(each["messages"])] for each in CHATS]),
}


@pytest.mark.parametrize("data", SAME.values(), ids=SAME)
def test_every_way_of_saving_the_same_examples_gives_the_same_tokens(tmp_path, data):
    assert shown(tmp_path, data) == EXPECTED


GOOD = json.dumps(CHATS[1]) + "\n"
FAULTS = [
    (b"", "is empty"),
    ("[]", "holds no examples"),
    (GOOD + "\n" + GOOD[:-3] + "\n" + GOOD, "line 3: it is not valid JSON"),
    (f"[\n{GOOD},{GOOD}", "the array of line 1 has no end"),
    (GOOD + '{"prompt": "a", "prompt": "b"}', "line 2: it has 'prompt' twice"),
    (GOOD + "[" * 100_000, "line 2: it is nested too deeply"),
    (GOOD + "7", "line 2: an example must be a JSON object"),
    (JSONL.encode("utf-16"), "line 1: it is UTF-16"),
    (table(pairs=PAIRS[::-1]).encode("cp1252"), "line 3: it is not UTF-8"),
    (GOOD + json.dumps(chat("\ud83d", "b")), "line 2: it is not UTF-8"),
    (b"PK\3\4\0", "it is a workbook"),
    ("a,b\n1,2\n", "no row names its columns"),
    ("prompt,Prompt,answer\n", "two columns are named 'prompt'"),
    (table() + "a, b,c\n", "line 5: it has more cells than there are columns"),
    (table() + 'a,"b\nc,d\n', "line 5: a cell in quotes is broken"),
    (table() + "a,\n", "line 5: its answer is empty"),
    (table() + ",b\n", "line 5: its prompt is empty"),
    (table() + "a,#NAME?\n", "line 5: a cell holds #NAME"),
    (table() + "a\n", "line 5: its answer is empty. Fill"),
    ("```json\n" + GOOD, "line 1: it is a comment or a Markdown fence"),
    ([chat(None, "b")], "line 1: its prompt is empty"),
    ([chat("a", "b", label=False)], "its 'label' says that it is not to be learnt"),
    ("prompt,answer,weight\na,b,1\nc,d,0\n", "^my.data, line 3: its 'weight' says"),
    ([{"text": "a"}], "line 1: it has 'text', and an example needs"),
    ([{"prompt": "a", "output": "b", "answer": "c"}], "both 'output' and 'answer'"),
    ([{"prompt": "a", "answer": 1.10}], "must be text"),
    (
        '{"prompt": "a", "answer": ' + '[{"type": "text", "text": ' * 700 + '"b"' + "}]" * 700 + "}",
        "line 1: content must",
    ),
    ([chat("a")], "no assistant's message"),
    ([chat([{"type": "image_url"}], "b")], "no images"),
    ([{"messages": [{"role": "narrator", "content": "a"}]}], "the role 'narrator'"),
    ([{"messages": [{"role": "assistant", "content": "a"}]}], "follows no user's message"),
    ([{"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}], "weight must be 0 or 1"),
]


@pytest.mark.parametrize(("data", "message"), FAULTS, ids=[message for _, message in FAULTS])
def test_a_fault_is_refused_with_its_line_and_its_cause(tmp_path, data, message):
    with pytest.raises(ModelError, match=message):
        prepared(tmp_path, data)
    assert not (tmp_path / "out").exists()


def test_all_examples_that_are_too_long_are_counted_and_the_limit_that_would_do_is_given(tmp_path):
    data = [CHATS[1], *(chat("a", "b" * length) for length in range(101, 113))]
    with pytest.raises(ModelError, match=r"(?s)^my.data, line 2: it has 122 tokens.*And 2 more.*--max-tokens 133"):
        prepared(tmp_path, data, max_tokens=121)
    assert max(prepared(tmp_path, data, max_tokens=133)[0].tokens) == 133


def test_what_is_not_learnt_is_noted(tmp_path):
    result, _ = prepared(tmp_path, [chat("a", "b", "c", Source="mail")])
    assert result.form == "JSON of chats"
    assert "'source'" in result.notes[0] and "after their last answer" in result.notes[1]


def test_a_cell_in_quotes_keeps_its_indentation_and_any_other_loses_its_padding(tmp_path):
    data = 'prompt, completion\n a , "  b\n  c "\n'
    assert shown(tmp_path, data) == shown(tmp_path, [chat("a", "  b\n  c")])


def test_alpaca_has_a_system_prompt_a_history_and_an_input(tmp_path):
    record = {"system": "S", "history": [["a", "b"]], "instruction": "Add", "input": "1 2", "output": "3"}
    assert shown(tmp_path, [record]) == [
        "<|turn|>system:S<|stop|>\n<|turn|>user:a<|stop|>\n<|turn|>assistant:«b<|stop|>»\n"
        "<|turn|>user:Add\n\n1 2<|stop|>\n<|turn|>assistant:«3<|stop|>»"
    ]


@pytest.mark.parametrize("indent", [None, 1])
def test_a_file_that_is_longer_than_a_record_may_be_is_read_in_pieces(tmp_path, monkeypatch, indent):
    monkeypatch.setattr(reading, "MAX_RECORD_CHARACTERS", 200)
    assert shown(tmp_path, json.dumps(CHATS * 20, indent=indent)) == EXPECTED * 20
    with pytest.raises(ModelError, match="line 31: it has more than 200 characters"):
        prepared(tmp_path, [*CHATS * 15, chat("a" * 900, "b"), *CHATS])


CELLS = st.text(st.sampled_from('ab ,;"\n\t|\\щ{['), min_size=1, max_size=12).map(lambda text: f"x{text}y")


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_a_table_and_jsonl_agree_whatever_the_cells_hold(pairs, separator):
    with tempfile.TemporaryDirectory() as folder:
        from_table = shown(Path(folder), table(pairs=pairs, delimiter=separator))
        assert from_table == shown(Path(folder), [chat(*pair) for pair in pairs])
