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
