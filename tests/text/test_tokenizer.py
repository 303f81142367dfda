import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from expertstream.errors import InputError
from expertstream.text import load_tokenizer


@pytest.fixture(scope="module", params=["gpt2", "llama", "gemma4"])
def any_tokenizer(request, gguf_checkpoint):
    return load_tokenizer(gguf_checkpoint(request.param))


@settings(deadline=None, derandomize=True, max_examples=60)
@given(text=st.text(st.characters(codec="utf-8", exclude_characters="▁<")))
def test_text_comes_back(any_tokenizer, text):
    assert any_tokenizer.decode(any_tokenizer.encode(text)) == text


def test_a_stream_gives_whole_characters(tokenizer):
    stream = tokenizer.stream()
    pieces = [stream.push(token) for token in tokenizer.encode("🦀é")]
    assert pieces[0] == ""
    assert "".join(pieces) == "🦀é"
    assert stream.push(tokenizer.encode("🦀")[0]) == ""
    assert stream.flush() == "\ufffd"


@pytest.mark.parametrize(("special", "text"), [(False, "<think>a"), (True, "<s><think>a")])
def test_controls_show_only_when_asked(tokenizer, special, text):
    tokens = tokenizer.encode("<s><think>a")
    assert tokenizer.decode(np.array(tokens), special=special) == text
    assert "".join(map(tokenizer.stream(special).push, tokens)) == text


def test_bos_follows_the_file_unless_told(gguf_checkpoint, tokenizer):
    adding = load_tokenizer(gguf_checkpoint(add_bos_token=True))
    assert adding.encode("") == tokenizer.encode("", add_bos=True) == [1]
    assert adding.encode("", add_bos=False) == tokenizer.encode("") == []


@pytest.mark.parametrize("token", [-1, 10**6, 1.0, "a", None])
def test_a_bad_id_is_refused(tokenizer, token):
    with pytest.raises(InputError, match="not a token id"):
        tokenizer.decode([token])


@pytest.mark.parametrize("text", [b"bytes", None, "half \ud83d"], ids=ascii)
def test_bad_text_is_refused(any_tokenizer, text):
    with pytest.raises(InputError):
        any_tokenizer.encode(text)


@settings(deadline=None, derandomize=True, max_examples=15)
@given(words=st.lists(st.sampled_from(["the", "it's", "12345", " ", "\n", ".", "é", "日本"])))
def test_long_text_is_tokenised_in_stretches_to_the_same_tokens(tokenizer, words):
    text = ("".join(words) + "end ") * (9000 // (len("".join(words)) + 4))
    found = tokenizer.encode(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("expertstream.text.vocabularies._STRETCH", len(text))
        assert found == tokenizer.encode(text)


def test_an_endless_word_comes_back(tokenizer):
    assert tokenizer.decode(tokenizer.encode("ab" * 20_000)) == "ab" * 20_000
