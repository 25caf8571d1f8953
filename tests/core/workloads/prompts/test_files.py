"""A file gives the same prompts as a clean one, or a message with the cause and the line."""

import json
import os

import pytest

from graphparity import UsageError
from graphparity.base.prompt import Chat
from graphparity.checks.api import make_case
from graphparity.results.rerun import rerun_command
from graphparity.workloads.prompts.file import read_prompts

HI = '[{"role": "user", "content": "Hi"}]'
CHAT = Chat(({"role": "user", "content": "Hi"},))


@pytest.fixture
def read(tmp_path):
    def read(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_prompts(tmp_path / name)

    return read


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8", "\r"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt", "\ncafé\n \n\ntwo"),
        ("p.txt", "café\n\ufefftwo\n"),
        ("p.txt", '{"id": 1, "prompt": "café"}\n{"text": "two"}\n'),
        ("p.txt", '[\n  "café",\n  "two"\n]'),
        ("p", '["café", "two"]'),
        ("p.json", '{"prompt": "café"}\n\n"two"\n'),
        ("p.json", '{"name": "mine", "Prompts": ["café", {"TEXT": "two"}]}'),
        ("p.jsonl", '[\n {"prompt": "café"},\n {"prompt": "two"}\n]'),
        ("p.jsonl", '["café", "two"]'),
        ("p.jsonl", '{\n "prompt": "café"\n}\n{\n "prompt": null,\n "text": "two"\n}'),
        ("p.jsonl", '{"custom_id": "a", "body": {"prompt": "café"}}\n"two"'),
        ("p.csv", "sep=;\nPrompt;Note, if any, or none\ncafé;a, b\ntwo;"),
        ("p.csv", "sep=|\nid|prompt\n1|café\n2|two"),
        ("p.csv", "Prompts,\n,\nid,PROMPT\n1,café\n,\n2,two\n"),
        ("p.csv", "My prompts\nExported,today\n\nid,prompt\n1,café\n2,two"),
        ("p.csv", 'id, prompt\n1, café\n2, "two"'),
        ("p.csv", ",prompt,,\n0,café,,\n1,two,,"),
        ("p.csv", "prompt,type\ncafé,text\ntwo,text"),
        ("p.tsv", "id,prompt\n1,café\n2,two"),
        ("p.csv", 'id,prompt\n1, café\n2, "two"'),
        ("p.csv", "id,prompt\n1,café,\n2,two,"),
        ("p.csv", "Exported,today\nid,text\n1,café\n2,two"),
        ("p.csv", "Prompts\nprompt\ncafé\ntwo"),
        ("p.csv", "Monday\n\ntext\ncafé\ntwo"),
        ("p.csv", "Exported,today,\ntext,kind,note\ncafé,a,\ntwo,b,"),
        ("p.csv", "prompt, note\ncafé, a\ntwo, b"),
        ("p.csv", 'prompt,note\n"café", a\ntwo," b"'),
        ("p.jsonl", f'{{"prompt": "café", "messages": {HI}}}\n{{"tag": 1, "tag": 2, "text": "two"}}'),
    ],
)
def test_however_it_was_saved_a_file_gives_the_same_prompts(read, name, text, encoding, newline):
    assert read(name, text.replace("\n", newline).encode(encoding)) == ("café", "two")


@pytest.mark.parametrize(
    ("name", "text", "prompts"),
    [
        (
            "p.txt",
            "a\u2028b\x0cc\x85d\x0be\x1cf\n  indented \n",
            ("a\u2028b\x0cc\x85d\x0be\x1cf", "  indented "),
        ),
        ("p.txt", '{"name": "Al\n"Quoted"\n# no comment', ('{"name": "Al', '"Quoted"', "# no comment")),
        ("p.txt", "Read it, text, and then sum it all up", ("Read it, text, and then sum it all up",)),
        ("p.jsonl", '"a\u2028b"\n[1, 2]\n{"input_ids": [3]}', ("a\u2028b", (1, 2), (3,))),
        ("p.jsonl", "[1, 2]", ((1, 2),)),
        ("p.txt", '[1, 2]\n{"name": "Al"}', ("[1, 2]", '{"name": "Al"}')),
        ("p.txt", "[1, 2]", ("[1, 2]",)),
        ("p.txt", '{"text": "a"}\nb', ('{"text": "a"}', "b")),
        ("p.txt", '{"text": "Once\n{"text": "Twice', ('{"text": "Once', '{"text": "Twice')),
        ("p.txt", "Hello, text\nb", ("Hello, text", "b")),
        ("p.txt", "text\nb", ("text", "b")),
        ("p.csv", "prompts\ntext\nb", ("text", "b")),
        ("p.csv", "prompts\nRead all of it; text\nb", ("Read all of it; text", "b")),
        ("p.csv", 'id,prompt\r\n1,"a, ""b""\r\n\r\nc"\r\n2,"  d\u2028e "', ('a, "b"\n\nc', "  d\u2028e ")),
        ("p.csv", "prompt\na; b\n007", ("a; b", "007")),
        ("p.csv", "sep=;\nprompt\nWell, then", ("Well, then",)),
        ("p.csv", "prompt\n" + "long " * 50_000, ("long " * 50_000,)),
        ("p.jsonl", f'{{"messages": {HI}}}\n{HI}\n{{"prompt": {HI}}}', (CHAT,) * 3),
        ("p.jsonl", HI, (CHAT,)),
        ("p.jsonl", '{"input_ids": [0, 0, 5, 6], "attention_mask": [0, 0, 1, 1]}', ((5, 6),)),
        ("p.jsonl", '{"prompt": [5, 6, 2], "Attention_Mask": [true, true, false]}', ((5, 6),)),
        ("p.tsv", 'id\tprompt\n1\t"def f():\n\treturn"\n2\t"a\nb"', ("def f():\n\treturn", "a\nb")),
        ("p.csv", 'id,prompt\n1,"Hello\nDear Al, hi"', ("Hello\nDear Al, hi",)),
        ("p.csv", "prompt,answer\nAdd 100 and 23,123", ("Add 100 and 23",)),
        ("p.txt", "1, 2, 3,", ("1, 2, 3,",)),
        ("p.txt", "1 2 3\nOnce", ("1 2 3", "Once")),
        ("p.json", '{"Messages": [{"Role": "User", "Content": [{"type": "text", "text": "Hi"}]}]}', (CHAT,)),
        ("p.txt", f'{{"messages": {HI}, "tools": [1]}}', (Chat(CHAT.messages, {"tools": [1]}),)),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_prompt_is_read_whole_and_as_written(read, name, text, prompts):
    assert read(name, text) == prompts


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("p.txt", "one\rtwo\rcafé".encode("cp1252"), "line 3: not UTF-8"),
        ("p.txt", "one\ntwo".encode("utf-16-le"), "line 1: .* UTF-16 with no byte-order mark"),
        ("p.txt", "one\ntwo".encode("utf-16")[:-1], "line 2: not UTF-16"),
        ("p.txt", "\nid\tPrompt\n1\tone", "line 2: this looks like a table's heading"),
        ("p.txt", "version https://git-lfs.github.com/spec/v1\nsize 9", "git lfs pull"),
        ("p.txt", "a\n<<<<<<< HEAD\nb\n=======\nc\n>>>>>>> x", "line 2: it holds merge-conflict"),
        ("p.txt", '{"prompt": "a"}\n{"prompt": b', "line 2: not JSON"),
        ("p.yaml", "- one", "yaml files are not read"),
        ("p.xlsx", b"PK\3\4", "save the prompts as text, JSON or CSV"),
        ("p.json", "[]", "empty"),
        ("p.json", '[\n "a",\n\n 7\n]', "line 4: a prompt is text, .* not 7"),
        ("p.json", '{"prompts": "a"}', "line 1: 'prompts' must be one list"),
        ("p.json", HI, "line 1: this is one message"),
        ("p.jsonl", '"a"\n{"prompt": "b"\n{"prompt": "c"}', "line 2: not JSON .the line ends too soon"),
        ("p.jsonl", '"a"\n"b""c"', "line 2: not JSON .more follows"),
        ("p.jsonl", '"a"\n{"prompt": "b", "Text": "c"}', "line 2: both 'prompt' and 'text'"),
        ("p.jsonl", '"a"\n{"prompt": "b", "prompt": "c"}', "line 2: the key 'prompt' stands twice"),
        ("p.jsonl", '{"question": "a"}', "line 1: give one of the fields .*question"),
        ("p.jsonl", '"a"\n""', "line 2: the prompt is empty"),
        ("p.jsonl", "[1]\n[1, 2.0]", "line 2: 2.0 is no token id"),
        ("p.jsonl", "[1]\n[true]", "line 2: True is no token id"),
        ("p.jsonl", "[1]\n[-100]", "line 2: -100 is no token id"),
        ("p.jsonl", '"a\\ud83d"', "line 1: .* is half of a character"),
        ("p.jsonl", '{"messages": "Hi"}', "line 1: messages must be a list"),
        ("p.jsonl", '{"messages": [{"from": "human", "value": "Hi"}]}', "line 1: a message needs a 'role'"),
        ("p.jsonl", '[{"role": "user", "content": [{"type": "image"}]}]', "line 1: only text"),
        ("p.jsonl", f'{{"system": "Be brief", "messages": {HI}}}', "line 1: 'system' stands beside"),
        ("p.jsonl", f'{{"messages": {HI}, "chat_template_kwargs": {{"truncation": 1}}}}', "'truncation'"),
        ("p.csv", "prompt\nHello,", "line 2: it has 2 cells"),
        ("p.csv", "id,prompt,\n1,Well, then", "line 2: a cell after the prompt has no heading"),
        ("p.csv", 'id,prompt\n1,"a\nb"\n2', "line 4: it has 1 cells"),
        ("p.csv", "id,prompt\n1,", "line 2: the prompt is empty"),
        ("p.csv", "id,prompt\n1,a\nid,prompt\n2,b", "line 3: this looks like a second heading"),
        ("p.csv", "Prompts\nof today\nid;prompt\n1;a", "line 3: this looks like a second heading"),
        ("p.csv", "question,type\nWhy,text\nWho,image", "no column headed"),
        ("p.csv", "```csv\nprompt\na\n```", "line 2: the table is inside a Markdown fence"),
        ("p.csv", "ask,answer\nWhat is it?,text\nWho?,me", "no column headed"),
        ("p.csv", "id,prompt\n1,Dear Al,\n2,b", "line 2: it has 3 cells"),
        ("p.csv", "prompt,text\na,b", "line 1: two columns"),
        ("p.csv", "prompt\n", "empty"),
        ("p.csv", "question,category\nWhy?,math\nSum up,text\nMore,code", "it has 'question', 'category'"),
        ("p.csv", "question,category\nSum up,text\nMore,code", "--prompt-field, or if line 2 is the heading"),
        ("p.csv", "ask;topic;note\nWhy;math;\n\nSum up;text;\nMore;code;", "it has 'ask', 'topic', 'note'"),
        ("p.csv", ",ask,topic\n0,Sum,text\n1,More,code", "no column headed"),
        ("p.csv", "role,content\nprompt,Hello\nanswer,Hi", "no column headed"),
        ("p.csv", "question\nWhat is it?\ntext\nMore", "it has 'question';"),
        ("p.csv", "word\nprompt\npear", "it has 'word';"),
        ("p.csv", 'ask\n"Read this\n\ntext\nand stop"', "no column headed"),
        ("p.csv", "Week 1,\nask,answer\nWhy,so", "it has 'ask', 'answer'"),
        ("p.csv", "id,prompt,text\n1,a,b", "it has 'id', 'prompt', 'text'.* --prompt-field"),
        ("p.tsv", 'id\tprompt\n1\t"It was\n2\tnight\n3\the said"\n4\tfine', "line 2: a quote .* line 4"),
        ("p.tsv", 'prompt\tnote\na\t"x\nb\t5"\nc\ty', "line 2: a quote here joins the rows"),
        ("p.tsv", 'prompt\n"It was\nhe said"', "line 2: a quote here joins the rows"),
        ("p.csv", 'id,prompt\n1,"It was\n2,he said"', "line 2: a quote here joins the rows"),
        ("p.csv", "prompt,note\na,b\nHello, world", "line 3: 'world' could be the rest of the prompt"),
        ("p.csv", "id;prompt;note\n1;Stop; think", "line 2: 'think' could be the rest"),
        ("p.csv", "prompt,note\nIt costs 1,000", "line 2: '000' could be the rest"),
        ("p.txt", "[1, 2]\n[3]", "line 1: these prompts look like token ids"),
        ("p.txt", "[504, 3575, 282]", "look like token ids"),
        ("p.txt", "504 3575 282\n17 9", "look like token ids"),
        ("p.csv", 'prompt\n"[1, 2]"\n[3]', "line 2: these prompts look like token ids"),
        ("p.txt", '{"question": "a"}\n{"question": "b"}', "it has 'question'.* --prompt-field"),
        ("p.json", '[{"id": 1, "row": {"ask": "a"}}]', "it has 'id', 'row', 'row.ask'.* --prompt-field"),
        ("p.jsonl", '{"input_ids": [5, 6], "attention_mask": [1]}', "for each of the 2 ids"),
        ("p.jsonl", '{"input_ids": [5, 6], "attention_mask": [1, 2]}', "a 0 or a 1"),
        ("p.jsonl", '{"input_ids": [5, 6], "attention_mask": [0, 0]}', "hides every token"),
    ],
)
def test_what_could_be_misread_is_refused_with_its_cause_and_line(read, name, content, said):
    with pytest.raises(UsageError, match=said):
        read(name, content)


def test_prompts_from_a_pipe_are_written_out_in_the_rerun_command(tmp_path):
    reading, writing = os.pipe()
    os.write(writing, b"one\n")
    os.close(writing)
    case = make_case("any", "graph", prompts=tmp_path / f"/dev/fd/{reading}")
    os.close(reading)
    assert f"--prompt-json={json.dumps(['one'])}" in rerun_command(case)
