"""The web page, in headless Chromium where a test is marked `browser`."""

import contextlib
import re
import shutil
from importlib import resources

import pytest

import expertstream
from expertstream.serve.page import OPEN_PATHS, _picture

QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]
HOSTILE = (
    "<script>window.ran = 1</script><img src=x onerror='window.ran = 1'>\n\n"
    "[a](javascript:window.ran=1) ![b](http://127.0.0.1:{port}/health)"
)


def test_every_file_is_served_without_the_key_and_the_figures_are_not(serve):
    endpoint = serve(key="secret")
    files = {file.name for file in (resources.files("expertstream.serve") / "static").iterdir()}
    assert {path.removeprefix("/static/") for path in OPEN_PATHS} == files - {"index.html"} | {"/"}
    for path in OPEN_PATHS:
        with contextlib.closing(endpoint.start(path)) as connection:
            response = connection.getresponse()
            assert response.status == 200
            assert response.headers["content-security-policy"].startswith("default-src 'none';")
    assert endpoint.call("/store")[0] == endpoint.call("/static/../page.py")[0] == 401


def test_the_picture_agrees_with_the_store_and_the_budget(served):
    served.chat(max_tokens=2)
    _, picture = served.call("/store")
    store, grid = picture["store"], picture["map"]
    resident = "".join(grid["resident"])
    assert len(resident) == grid["layers"] * grid["experts"]
    # An expert has three slices, of which one that is partly in memory has one or two.
    whole, partly = resident.count("2"), resident.count("1")
    assert 0 < 3 * whole + partly <= store["fills"] - store["evictions"] <= 3 * whole + 2 * partly
    assert sum(picture["budget"].values()) <= picture["budget_bytes"]


def test_a_model_that_fits_has_a_budget_and_no_map(tiny_gguf):
    with expertstream.load(tiny_gguf, stream=False, threads=1, context=256) as model:
        picture = _picture(model)
    assert picture["map"] is None
    assert picture["budget"]["experts"] >= picture["expert_bytes"] > 0


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        launched = driver.chromium.launch(executable_path=program, args=QUIET)
        yield launched
        launched.close()


@pytest.fixture
def expect(browser):
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)
    return expect


@pytest.fixture
def visit(browser):
    """Opens the page. Its scripts must not fail, break the policy or ask for any other address."""
    faults = []
    with contextlib.ExitStack() as stack:

        def opened(endpoint, **options):
            address = f"http://127.0.0.1:{endpoint.port}/"
            allowed = re.compile(re.escape(address) + r"(static/.*|store|v1/chat/completions|)")
            page = stack.enter_context(browser.new_context(**options)).new_page()
            page.on("pageerror", faults.append)
            page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
            page.on("request", lambda asked: allowed.fullmatch(asked.url) or faults.append(asked))
            page.goto(address)
            return page

        yield opened
    assert not faults


def send(page, text="Hi"):
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name="Send").click()


@pytest.mark.browser
def test_markup_in_a_message_or_an_answer_is_text(served, script, visit, expect):
    script.reply = HOSTILE.format(port=served.port)
    page = visit(served)
    send(page, "<b>Hi</b>")
    expect(page.locator(".summary")).to_contain_text("tokens")
    expect(page.locator(".user")).to_have_text("<b>Hi</b>")
    expect(page.locator(".answer")).to_contain_text(script.reply.split("\n")[0])
    expect(page.locator("#turns").locator("script, img, b")).to_have_count(0)
    expect(page.locator(".answer a")).to_have_text(["b"])
    assert page.evaluate("window.ran") is None
    with pytest.raises(Exception, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<i>'")


@pytest.mark.browser
def test_progress_stop_retry_reasoning_and_reload(served, script, visit, expect):
    script.reply = "<think>Hm.</think>It is **so**."
    script.go.clear()
    page = visit(served)
    send(page)
    expect(page.locator(".progress")).to_contain_text(re.compile(r"prompt: \d+ of \d+ tokens"))
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".summary")).to_have_text("Stopped")
    served.stats_when(lambda stats: not stats["running"])
    script.go.set()
    page.get_by_role("button", name="Retry").click()
    expect(page.locator(".summary")).to_contain_text("tokens")
    page.reload()
    expect(page.locator(".answer strong")).to_have_text(["so"])
    expect(page.get_by_text("Hm.")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.get_by_text("Hm.")).to_be_visible()
    send(page, "Why?")
    expect(page.locator(".summary").nth(1)).to_contain_text("tokens")
    assert re.match(r"user: Hi\s*assistant: It is \*\*so\*\*\.\s*user: Why", script.prompts[-1])
    send(page, "long " * 100)
    expect(page.get_by_role("alert")).to_contain_text("256")


@pytest.mark.browser
def test_the_key_is_asked_for_and_a_phone_has_room_for_all(serve, script, visit, expect):
    script.reply = f"{'w' * 70}\n```\n{'x' * 70}\n```"
    page = visit(serve(key="secret"), viewport={"width": 360, "height": 700}, color_scheme="dark")
    for key in ("wrong", "secret"):
        page.get_by_role("textbox", name="API key").fill(key)
        expect(page.get_by_role("alert")).to_have_count(int(key == "secret"))
        page.get_by_role("button", name="Connect").click()
    send(page)
    expect(page.locator(".summary")).to_contain_text("tokens")
    overflows = "e => e.scrollWidth > e.clientWidth"
    assert not any(page.locator(part).evaluate(overflows) for part in ("html", "#scroller"))
    page.get_by_role("button", name="Memory").click()
    expect(page.locator("#resident")).to_have_text(re.compile(r"\d+ of \d+"))
    expect(page.locator("#map")).to_be_in_viewport()
    assert not any(page.locator(part).evaluate(overflows) for part in ("html", "#store"))


MARKDOWN = {
    "# a\nb *c* **d** ***e*** `*f*` ~~g~~": "<h2>a</h2><p>b <em>c</em> <strong>d</strong> "
    "<strong><em>e</em></strong> <code>*f*</code> <s>g</s></p>",
    "a_b_c, 2 * 3 * 4, \\*d\\*": "<p>a_b_c, 2 * 3 * 4, *d*</p>",
    "**a *b* c**": "<p><strong>a <em>b</em> c</strong></p>",
    "3. a\n   - b\n\n4. c\n   ```\n   d\n   ```": '<ol start="3"><li><p>a</p><ul><li><p>b</p></li>'
    '</ul></li><li><p>c</p><pre tabindex="0"><code>d</code></pre></li></ol>',
    "> a\n\n---\n```html\n<b>": "<blockquote><p>a</p></blockquote><hr>"
    '<pre tabindex="0"><code>&lt;b&gt;</code></pre>',
    "a | b\n-|-\n1 | 2\\|": '<div class="table" tabindex="0"><table><thead><tr><th>a</th><th>b</th>'
    "</tr></thead><tbody><tr><td>1</td><td>2|</td></tr></tbody></table></div>",
}
STREAMED = """async (text) => {
    const { render } = await import("/static/markdown.js");
    const node = document.createElement("div");
    const step = Math.ceil(text.length / 40);
    for (let end = 0; end < text.length + step; end += step) render(node, text.slice(0, end));
    return node.innerHTML;
}"""


@pytest.mark.browser
def test_markdown_as_it_streams(served, visit):
    page = visit(served)
    assert {text: page.evaluate(STREAMED, text) for text in MARKDOWN} == MARKDOWN
    for unit in (">", "- ", "*a ", "[", "`a``"):
        assert "end" in page.evaluate(STREAMED, unit * 2000 + "end")
