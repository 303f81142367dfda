import json

import pytest

from expertstream.errors import InputError
from expertstream.routing.workload import read_prompts


def test_the_shipped_prompts_all_open_differently():
    assert len({prompt[:3] for prompt in read_prompts()}) == len(read_prompts()) == 16


def test_lines_and_json_lines(tmp_path):
    (text := tmp_path / "p.txt").write_bytes('{"a"}\r\n\r\nGrüße\r\n'.encode("utf-16"))
    assert read_prompts(text) == ['{"a"}', "Grüße"]
    (lines := tmp_path / "p.jsonl").write_text('"a\\nb"\n{"prompt": "c"}\n')
    assert read_prompts(lines) == ["a\nb", "c"]
    lines.write_text('"a"\n{"text": "c"}\n')
    with pytest.raises(InputError, match="line 2"):
        read_prompts(lines)


def test_conversations_keep_their_messages_and_tools(tmp_path):
    asked, tools = [{"role": "user", "content": "Hi"}], [{"type": "function"}]
    values = [{"messages": asked, "id": 1}, {"messages": asked, "tools": tools}, asked]
    (path := tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, values)))
    assert read_prompts(path) == [{"messages": asked}, values[1], {"messages": asked}]
    path.write_text('{"messages": []}')
    with pytest.raises(InputError, match="line 1"):
        read_prompts(path)
