from expertstream.text.thinking import template_arguments


def test_nothing_asked_leaves_the_template_its_defaults():
    assert template_arguments("", None, None, None) == {}


def test_no_reasoning_is_said_in_every_familys_words():
    off = {"enable_thinking": False, "thinking": False, "reasoning_effort": "none"}
    assert template_arguments("", None, "none", None) == off
    assert template_arguments("", None, None, False) == off
    assert template_arguments("<|channel|>", None, "none", None)["reasoning_effort"] == "low"


def test_a_named_argument_wins():
    assert template_arguments("", {"thinking": False}, "high", None)["thinking"] is False
