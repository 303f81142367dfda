TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]


def test_a_call_that_cannot_be_read_is_text_and_is_counted(serve, script):
    served = serve()
    script.reply = '<tool_call>{"name": "other", "arguments": {}}</tool_call>'
    (choice,) = served.chat(tools=TOOLS).choices
    assert (choice.message.content, choice.finish_reason) == (script.reply, "stop")
    stats = served.stats_when(lambda stats: stats["requests"])
    assert stats["total"]["unread_calls"] == stats["requests"][0]["unread_calls"] == 1
    assert "\nexpertstream_unread_calls_total 1.0\n" in served.call("/metrics")[1]


def test_a_call_in_reasoning_counts_only_if_the_model_stopped_there(served, script):
    call = '<think><tool_call>{"name": "f"}</tool_call>'
    script.reply = call
    assert served.chat(tools=TOOLS).choices[0].finish_reason == "tool_calls"
    script.reply = call + " Or not."
    (choice,) = served.chat(tools=TOOLS, max_tokens=len(call)).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)
