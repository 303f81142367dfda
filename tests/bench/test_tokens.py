import pytest

from expertstream.bench.tokens import built_in_token_ids, read_token_ids
from expertstream.errors import InputError


@pytest.mark.parametrize(
    "data", [b"5 60 700", b"5\r\n60\r\n700\r\n", b"\xef\xbb\xbf5\t60\n\n 700 ", b"5\xc2\xa060\r700"]
)
def test_any_white_space_separates_ids(tmp_path, data):
    (tmp_path / "ids").write_bytes(data)
    assert read_token_ids(tmp_path / "ids") == [5, 60, 700]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"1 2\n1,000 3", "line 2: '1,000' is not a token id"),
        (b"1 -2", "line 1: '-2'"),
        (b"1 2.0", "line 1: '2.0'"),
        (b"1 " + b"9" * 5000, "not a token id"),
        (b"7\n", "fewer than two"),
        ("1 2".encode("utf-16"), "saved as UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, data, message):
    (tmp_path / "ids").write_bytes(data)
    with pytest.raises(InputError, match=message):
        read_token_ids(tmp_path / "ids")


def test_a_missing_file(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        read_token_ids(tmp_path / "ids")


def test_the_built_in_text_repeats_only_with_a_warning(capsys):
    assert len(built_in_token_ids(lambda text: range(len(text.split())), 500)) == 500
    assert capsys.readouterr().err == ""
    assert built_in_token_ids(lambda _: [1, 2, 3], 5) == [1, 2, 3, 1, 2]
    assert "is repeated" in capsys.readouterr().err
