"""The page at /, in a real browser, against the real app on loopback."""

import base64
import re
from contextlib import ExitStack

import httpx
import pytest
from PIL import Image
from playwright.sync_api import expect
from starlette.applications import Starlette
from starlette.routing import Mount

import qiln
from qiln.cli import parse
from qiln.media.pictures import open_picture
from qiln.serve.app import create_app
from qiln.serve.settings import ServerSettings
from tests.support.audio import encoded
from tests.support.browser import PATIENCE_MS, chromium
from tests.support.fake_runner import FakeRunner, fake_llm
from tests.support.listener import Listener, spoken
from tests.support.serving import app_thread, on_demand
from tests.support.talker import PAUSE, Talker
from tests.vision.kits import picture

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script><b>bold</b>"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """No test may make it throw, break its policy, or load from another host."""
    faults = []
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        context.set_default_timeout(PATIENCE_MS)
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda sent: "//127.0.0.1:" in sent.url or faults.append(sent.url))
        yield page
    assert not faults


@pytest.fixture
def talker(tmp_path):
    made = []

    def new(**options):
        made.append(Talker(tmp_path / str(len(made)), **options))
        return made[-1]

    yield new
    for each in made:
        each.resume()
        each.llm.close()


@pytest.fixture
def serve(talker):
    """Gives the page's address. `serve.stop()` drops every connection."""
    with ExitStack() as stack:

        def start(models, prefix="", **settings):
            llms = {name: getattr(model, "llm", model) for name, model in models.items()}
            app = create_app(llms, ServerSettings(**settings))
            app = Starlette(routes=[Mount(prefix, app)]) if prefix else app
            port, _ = stack.enter_context(app_thread(app, grace_seconds=0.01))
            return f"http://127.0.0.1:{port}{prefix}"

        start.stop = stack.close
        yield start


def visit(page, url):
    page.goto(url)
    expect(page.get_by_role("checkbox").first).to_be_visible()


def box(page):
    return page.get_by_role("textbox", name="Message")


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def reply(page, name):
    return page.get_by_role("article", name=name, exact=True).last


def send(page, text):
    box(page).fill(text)
    box(page).press("Enter")
    expect(box(page)).to_have_value("")


def settle(page):
    expect(button(page, "Send")).to_be_enabled()


def ask(page, text):
    send(page, text)
    settle(page)


def copied_by(page, name):
    page.evaluate("document.querySelector('#status').replaceChildren()")
    button(page, name).click()
    expect(page.get_by_role("status")).to_contain_text("Copied")
    return page.evaluate("navigator.clipboard.readText()")


def test_only_the_pages_files_need_no_key_and_it_can_be_switched_off(talker, serve):
    def statuses(url, **headers):
        paths = ("/", "/page/main.js", "/page/models", "/page/routes.py", "/page/..%2Froutes.py")
        headers["accept"] = "text/html"
        with httpx.Client(base_url=url, headers=headers, trust_env=False) as http:
            return [http.get(path).status_code for path in paths]

    models = {"a": talker()}
    url = serve(models, api_key="sesame")
    assert statuses(url) == [200, 200, 401, 401, 401]
    assert statuses(url, authorization="Bearer sesame") == [200, 200, 200, 404, 404]
    shown = httpx.get(url, headers={"accept": "text/html"}, trust_env=False)
    policy = shown.headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy
    assert statuses(serve(models, page=parse(["serve", "a", "--no-page"]).page)) == [404] * 5


def test_answers_stream_side_by_side_and_each_model_keeps_its_conversation(page, talker, serve):
    a, b = talker(), talker()
    a.text, b.text = f"Apples{PAUSE} are red.", f"Bananas{PAUSE} are not."
    visit(page, serve({"a": a, "b": b}))
    button(page, "Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    send(page, "Name a fruit, please.")
    expect(page.locator(".answer")).to_have_text(["Apples", "Bananas"])
    left, right = (reply(page, name).bounding_box() for name in "ab")
    assert left["y"] == right["y"] and left["x"] + left["width"] < right["x"]

    button(page, "Stop b").click()
    a.resume()
    expect(reply(page, "a")).to_contain_text(re.compile(r"are red.*\d tokens/s.*0 of \d+", re.S))
    expect(reply(page, "b")).to_contain_text("Stopped.")
    a.text = b.text = "Fine."
    b.resume()
    ask(page, "Why?")
    opening = "system: Be brief.\nuser: Name a fruit, please.\nassistant: "
    assert a.prompts[-1] == f"{opening}Apples are red.\nuser: Why?\nassistant:"
    assert b.prompts[-1] == f"{opening}Bananas\nuser: Why?\nassistant:"
    expect(reply(page, "a")).to_contain_text(re.compile(r"[1-9]\d+ of \d+ prompt tokens cached"))

    b.text = "Better."
    button(page, "Retry b").click()
    settle(page)
    assert b.prompts[-1] == b.prompts[-2] and len(a.prompts) == 2
    box(page).fill("a draft")
    page.reload()
    answers = ["Apples are red.", "Bananas", "Fine.", "Better."]
    expect(page.locator(".answer")).to_have_text(answers)
    expect(box(page)).to_have_value("a draft")

    button(page, "New chat").click()
    page.get_by_role("checkbox", name="b").uncheck()
    ask(page, "Hi")
    assert a.prompts[-1] == "system: Be brief.\nuser: Hi\nassistant:" and len(b.prompts) == 3


def test_replies_are_readable_and_never_markup(page, talker, serve):
    model, code = talker(), f"if a < b:\n\n    print('{MARKUP}')"
    plain = f"{MARKUP} [a](javascript:alert(3)) ![b](/x.png) 2*3*4, 2 * 3 * 4, __init__, *.py, *.js"
    plain += "\n1969. A year"
    model.text = (
        f"<think>Hmm {MARKUP}</think># Title\n{plain}\n\n3. **one** `x*y*z`\n   - inner\n7. two\n\n"
        f"|h|\n|-|\n|c|extra|\n\n> quoted\n\n```python\n{code}\n```\n{'> ' * 20}deep"
    )
    visit(page, serve({MARKUP: model}))
    ask(page, MARKUP)
    card = reply(page, MARKUP)
    assert page.locator("#turns, #models").locator("img, script, b, a").count() == 0
    assert card.locator(".answer > p").text_content() == plain
    shown = {"h4": ["Title"], "li strong": ["one"], "li code": ["x*y*z"], "ol ul li": ["inner"]}
    for selector, texts in {**shown, "td": ["c", "extra"], "pre": [code]}.items():
        assert card.locator(".answer").locator(selector).all_text_contents() == texts
    assert card.locator("ol > li").evaluate_all("all => all.map(li => li.value)") == [3, 7]
    expect(card.locator("blockquote")).to_contain_text(["quoted", "deep"])

    expect(card.get_by_text("Hmm")).to_be_hidden()
    card.get_by_text("Reasoning").press("Enter")
    expect(card.get_by_text(f"Hmm {MARKUP}")).to_be_visible()

    assert copied_by(page, "Copy the code") == code
    page.evaluate("navigator.clipboard.writeText = undefined")  # as over plain HTTP
    assert copied_by(page, f"Copy the reply of {MARKUP}") == model.text.partition("</think>")[2]
    assert "TrustedHTML" in page.evaluate(
        "try { document.body.innerHTML = '' } catch (e) { `${e}` }"
    )


def test_nested_markdown_is_laid_out(page, talker, serve):
    model = talker()
    model.text = (
        "````md\n```py\nx\n```\n````\n**use `a**b` here**\n\n- # Head\n- #1 fan\n\n"
        "|code|means|\n|-|-|\n|`a || b`|or|\n|`a \\| b`|bits|"
    )
    visit(page, serve({"a": model}))
    ask(page, "Go.")
    shown = {"pre": ["```py\nx\n```"], "strong": ["use a**b here"], "strong code": ["a**b"]}
    shown |= {"li h4": ["Head"], "li p": ["#1 fan"], "td": ["a || b", "or", "a | b", "bits"]}
    for selector, texts in shown.items():
        assert page.locator(".answer").locator(selector).all_text_contents() == texts


def middle(locator):
    place = locator.bounding_box()
    return place["x"] + place["width"] / 2, place["y"] + place["height"] / 2


def test_a_late_or_double_click_does_nothing_else(page, talker, serve):
    model = talker()
    visit(page, serve({"a": model}))
    ask(page, "One")
    model.text = f"Begun{PAUSE}, ended."
    send(page, "Two")
    expect(reply(page, "a")).to_contain_text("Begun")
    box(page).fill("a draft")
    places = [middle(button(page, name)) for name in ("Stop a", "Stop")]
    button(page, "Stop a").dblclick()
    for place in places:
        page.mouse.click(*place)
    expect(reply(page, "a")).to_contain_text(re.compile(r"Begun\s+Stopped"))
    expect(box(page)).to_have_value("a draft")
    assert len(model.prompts) == 2

    for clicks in (1, 2):  # the second lands on the turn before
        button(page, "Edit your last message").dispatch_event("click", {"detail": clicks})
    expect(page.locator(".answer")).to_have_text(["Hello."])


def test_answers_outlive_a_slip_and_a_failed_retry(page, talker, serve):
    model = talker()
    visit(page, serve({"a": model}))
    ask(page, "One")
    ask(page, "Two")
    box(page).fill("a draft")
    for name in ("Edit your last message", "New chat", "Undo new chat", "Undo edit"):
        button(page, name).click()
    expect(page.locator(".prompt p")).to_have_text(["One", "Two"])
    expect(box(page)).to_have_value("a draft")

    page.route("**/v1/chat/completions", lambda route: route.abort(), times=1)
    button(page, "Retry a").click()
    expect(reply(page, "a")).to_contain_text(re.compile(r"Hello.*earlier.*be reached", re.S))
    ask(page, "Three")
    assert model.prompts[-1].endswith("Two\nassistant: Hello.\nuser: Three\nassistant:")


def test_each_columns_end_is_in_view_and_a_silence_is_told(page, talker, serve):
    models = {name: talker() for name in ("long", "middling", "short")}
    for (name, model), lines in zip(models.items(), (70, 30, 0), strict=True):
        model.text = "x\n\n" * lines + f"{name} ends"
    models["short"].text += f"{PAUSE}."
    visit(page, serve(models))
    send(page, "Go.")
    for name in models:
        expect(page.get_by_text(f"{name} ends")).to_be_in_viewport()
    page.evaluate("const now = Date.now; Date.now = () => now() + 20_000")
    expect(reply(page, "short").get_by_text("has sent nothing for")).to_be_in_viewport()


def test_long_names_fit_a_short_screen(page, talker, serve):
    page.set_viewport_size({"width": 340, "height": 400})
    visit(page, serve({f"{number}{'long' * 30}": talker() for number in range(4)}))
    ask(page, "Hi")
    box(page).fill("line\n" * 20)
    button(page, "Settings").click()
    expect(button(page, "Send")).to_be_in_viewport(ratio=1)
    size = "node => [node.scrollWidth, node.scrollHeight]"
    assert page.locator("html").evaluate(size) == [340, 400]
    assert page.locator("#models").evaluate("node => node.scrollWidth <= node.clientWidth")


def test_settings_reach_the_request_and_a_bad_one_holds_it_back(page, talker, serve):
    model = talker()
    model.text = "1234567890"
    visit(page, serve({"a": model}))
    button(page, "Settings").click()
    fields = {"Temperature": 0.5, "Top-p": 0.9, "Top-k": 7, "Min-p": 0.1, "Seed": 0}
    fields |= {"Max tokens": 4, "Repetition penalty": 1.1, "Presence penalty": -1}
    for label, value in {**fields, "Top-p": 9}.items():
        page.get_by_label(label).fill(str(value))
    page.keyboard.press("Escape")
    box(page).fill("Count.")
    box(page).press("Enter")
    expect(page.get_by_label("Top-p")).to_be_focused()
    expect(box(page)).to_have_value("Count.")

    page.get_by_label("Top-p").fill("0.9")
    page.get_by_role("combobox", name="Reasoning").select_option("Off")
    with page.expect_request("**/v1/chat/completions") as sent:
        ask(page, "Count.")
    body = sent.value.post_data_json
    assert {label: body[re.sub("[- ]", "_", label.lower())] for label in fields} == fields
    assert body["reasoning_effort"] == "none" and "frequency_penalty" not in body
    expect(reply(page, "a")).to_contain_text(re.compile(r"1234\s+Cut off at 4 tokens"))


def test_at_a_phones_width_from_the_keyboard(page, talker, serve):
    a, b, name = talker(), talker(), "owner/" + "long" * 30
    a.text, b.text = f"```\n{'x' * 200}\n```\n{'y' * 200}{PAUSE}", "no"
    page.set_viewport_size({"width": 340, "height": 640})
    visit(page, serve({name: a, "b": b}))
    expect(box(page)).to_be_focused()
    page.keyboard.type("one")
    page.keyboard.press("Shift+Enter")
    for composing in ({"isComposing": True}, {"keyCode": 229}):
        box(page).dispatch_event("keydown", {"key": "Enter", **composing})
    page.keyboard.type("two\n")
    expect(reply(page, name)).to_contain_text("y" * 200)
    assert a.prompts == ["user: one\ntwo\nassistant:"]
    page.keyboard.type("early\n")
    expect(page.get_by_role("alert")).to_contain_text("Wait for the replies")
    page.keyboard.press("Escape")
    expect(page.get_by_role("status")).to_contain_text(f"{name}: stopped")

    button(page, "Settings").press("Enter")
    overflowing = "all => all.filter(node => node.scrollWidth > node.clientWidth).map(n => n.id)"
    assert page.locator("html, #scroller, #models, #settings").evaluate_all(overflowing) == []
    button(page, "Edit your last message").press("Enter")
    expect(box(page)).to_be_focused()
    expect(box(page)).to_have_value("one\ntwo\n\nearly")
    expect(page.get_by_role("article")).to_have_count(0)


def test_the_view_follows_a_reply_until_the_reader_scrolls_away(page, talker, serve):
    model = talker()
    model.text = PAUSE.join("-\n\n" * 40 + word for word in ("first", "second", "third"))
    visit(page, serve({"a": model}))
    send(page, "Go.")
    expect(page.get_by_text("first", exact=True)).to_be_in_viewport()
    page.get_by_role("region", name="Conversation").evaluate("node => node.scrollTop = 0")
    model.resume()
    expect(page.get_by_text("second", exact=True)).to_be_attached()
    expect(page.get_by_text("Go.")).to_be_in_viewport()
    button(page, "Jump to latest").click()
    model.resume()
    expect(page.get_by_text("third", exact=True)).to_be_in_viewport()


def test_a_seventh_column_waits_in_words_for_a_connection(page, talker, serve):
    models = {f"m{number}": talker() for number in range(8)}
    for model in models.values():
        model.text = f"Begun{PAUSE}, ended."
    visit(page, serve(models))
    for choice in page.get_by_role("checkbox").all()[3:]:
        choice.check()
    send(page, "Go.")
    expect(page.locator(".answer")).to_have_text(["Begun"] * 6 + [""] * 2)
    expect(reply(page, "m7")).to_contain_text("Waiting its turn")
    button(page, "Stop m6").click()
    for model in models.values():
        model.resume()
    settle(page)
    expect(page.locator(".answer")).to_have_text(["Begun, ended."] * 6 + ["", "Begun, ended."])
    assert not models["m6"].prompts


def test_models_that_cannot_chat_say_so(page, talker, serve, tmp_path):
    base = talker(template=None)
    base.text = " a *time*"
    pooled = FakeRunner(output="pooled", whole_inputs=True, max_tokens=64)
    with fake_llm(tmp_path, pooled) as encoder, fake_llm(tmp_path) as bare:
        visit(page, serve({"encoder": encoder, "bare": bare, "base": base}))
        for name, words in (("encoder", "gives vectors"), ("bare", "has no tokenizer")):
            expect(page.get_by_role("checkbox", name=name)).to_be_disabled()
            expect(page.get_by_text(f"{name} {words}")).to_be_visible()
        ask(page, "Once upon")
    expect(reply(page, "base")).to_contain_text(re.compile(r"a \*time\*\s+With no chat template"))
    assert base.prompts == ["Once upon"]


def test_the_key_is_asked_for_behind_a_prefix(page, talker, serve):
    page.goto(serve({"a": talker()}, "/team/llm", api_key="sésame"))
    key = page.get_by_label("API key")
    expect(key).to_be_focused()
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("dialog")).to_contain_text("That key is wrong")
    key.fill("sésame")
    key.press("Enter")
    expect(box(page)).to_be_focused()
    visit(page, page.url)
    ask(page, "Hi")
    expect(reply(page, "a")).to_contain_text("Hello.")


def test_a_full_context_has_a_way_on(page, talker, serve):
    model = talker(ctx_len=80, max_tokens=80)
    visit(page, serve({"a": model}))
    ask(page, "9" * 99)
    expect(reply(page, "a")).to_contain_text(re.compile("The message is too long.*holds 80 tokens"))
    ask(page, "1" * 30)
    ask(page, "2" * 30)
    expect(reply(page, "a")).to_contain_text(re.compile("conversation is too long.*Every earlier"))
    button(page, "Retry without earlier messages").click()
    settle(page)
    model.text = "3" * 64
    ask(page, "?")
    assert model.prompts[-1] == f"user: {'2' * 30}\nassistant: Hello.\nuser: ?\nassistant:"
    expect(reply(page, "a")).to_contain_text("Cut off by the end of the context. It sees 1 of your")


def test_failures_are_told_and_keep_what_was_said(page, talker, serve):
    a, b = talker(), talker()
    a.text = b.text = f"So far{PAUSE}, and a great deal more."
    visit(page, serve({"a": a, "b": b}))
    send(page, "Go.")
    expect(page.locator(".answer")).to_have_text(["So far"] * 2)
    b.llm.runner.closed = True  # its next step fails
    b.resume()
    expect(reply(page, "b")).to_have_attribute("data-state", "failed")
    expect(reply(page, "b").locator(".error")).to_contain_text("AssertionError")
    serve.stop()
    expect(reply(page, "a")).to_contain_text(re.compile(r"So far\s+The connection broke"))
    button(page, "Retry a").click()
    expect(reply(page, "a")).to_contain_text("The server cannot be reached")


def test_adapters_give_their_own_replies_and_may_be_unloaded(page, server, adapter_dir):
    def change(route, **more):
        server.http.post(f"/v1/{route}_lora_adapter", json={"lora_name": "new", **more})

    messages = [{"role": "user", "content": "Hi"}]
    change("load", lora_path="spare")
    visit(page, server.url)
    page.get_by_role("checkbox", name="new adapter").check()
    change("unload")
    button(page, "Settings").click()
    page.get_by_label("Max tokens").fill("8")
    ask(page, "Hi")
    expect(reply(page, "new")).to_contain_text("no longer has this model")
    expect(page.get_by_role("checkbox")).to_have_count(3)
    texts = []
    for name in ("tiny", "sql", "poems"):
        wanted = server.client.chat.completions.create(
            model=name, messages=messages, temperature=0, max_tokens=8
        )
        texts.append(wanted.choices[0].message.content)
        assert copied_by(page, f"Copy the reply of {name}") == texts[-1]
    assert len(set(texts)) == 3


def hand_over(page, how, path, kind="image/png"):
    """Pastes or drops a file."""
    page.evaluate(
        """([how, name, encoded, type]) => {
          const data = new DataTransfer();
          const bytes = Uint8Array.from(atob(encoded), (letter) => letter.charCodeAt(0));
          data.items.add(new File([bytes], name, { type }));
          const options = { bubbles: true, clipboardData: data, dataTransfer: data };
          const event = new (how === "paste" ? ClipboardEvent : DragEvent)(how, options);
          document.querySelector("#message").dispatchEvent(event);
        }""",
        [how, path.name, base64.b64encode(path.read_bytes()).decode(), kind],
    )


def test_a_dropped_recording_is_transcribed(page, serve, tiny_llama, tmp_path):
    talk, broken = tmp_path / "talk.wav", tmp_path / "broken.webm"
    talk.write_bytes(encoded(spoken("one", "<b>&-->", "two", "three", "four", "five"))[:-32000])
    broken.write_text("words")
    with Listener().llm(tiny_llama) as llm:
        page.goto(serve({"ears": llm}))
        expect(page.locator("#introduction")).to_contain_text("Drop a recording")
        expect(page.locator("#models label")).to_have_text("ears hears")
        hand_over(page, "drop", talk, "audio/wav")
        expect(page.locator(".answer")).to_have_text("one <b>&--> two three four")
        expect(page.locator(".note")).to_contain_text("'talk.wav' is cut short")
        page.locator("#recording-files").set_input_files(broken)
        expect(page.locator(".reply .error p").last).to_contain_text("is not audio")
        page.reload()
        page.get_by_role("button", name="Retry ears").click()
        expect(page.locator(".reply .error p").last).to_contain_text("Drop it again")


def test_pictures_go_to_the_models_that_see(page, seeing, tiny_llama, tmp_path):
    pasted, dropped, photo, broken = (tmp_path / n for n in ("a.png", "b.png", "c.jpg", "d.png"))
    picture(90, 50).save(pasted)
    picture(40, 70).save(dropped)
    turned = Image.Exif()
    turned[274] = 6
    picture(4000, 3000).save(photo, quality=95, exif=turned)
    broken.write_text("no picture")
    sent = []
    page.on("request", lambda each: each.method == "POST" and sent.append(each.post_data_json))
    visit(page, seeing.url)
    attached = page.get_by_role("list", name="Pictures to send").get_by_role("img")
    expect(page.locator("#models label").filter(has_text="eyes")).to_contain_text("sees")
    hand_over(page, "paste", pasted)
    expect(attached).to_have_count(1)
    hand_over(page, "drop", dropped)
    expect(attached).to_have_count(2)
    with page.expect_file_chooser() as chooser:
        button(page, "Add picture").click()
    chooser.value.set_files([photo, broken])
    expect(page.get_by_role("alert")).to_contain_text("d.png is not a picture")
    button(page, "Remove b.png").click()
    ask(page, "What?")
    expect(reply(page, str(tiny_llama))).to_contain_text("cannot see pictures")
    expect(reply(page, "eyes")).to_contain_text("prompt tokens")
    contents = {body["model"]: body["messages"][0]["content"] for body in sent}
    assert contents[str(tiny_llama)] == "What?"
    small, large = (open_picture(part["image_url"]["url"]) for part in contents["eyes"][:2])
    assert small.tobytes() == picture(90, 50).tobytes()
    assert large.size == (1536, 2048)

    page.reload()
    expect(page.get_by_role("region").get_by_role("img")).to_have_count(2)
    hand_over(page, "paste", dropped)
    expect(attached).to_have_count(1)
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    button(page, "Edit your last message").click()
    expect(attached).to_have_count(3)
    page.get_by_role("checkbox").first.uncheck()
    expect(button(page, "Add picture")).to_be_hidden()
    button(page, "Send").click()
    expect(page.get_by_role("alert")).to_contain_text("None of the ticked models can see")


def test_the_list_shows_what_is_loaded(page, tiny_llama, tiny_gpt2, tmp_path, monkeypatch):
    monkeypatch.setenv("QILN_HOME", str(tmp_path))
    for model in (tiny_llama, tiny_gpt2):
        qiln.compile(model, weights="exact")
    with on_demand(flags={"weights": "exact", "ctx_len": 64}) as server:
        page.goto(server.url)
        chips = page.locator("#models label")
        expect(chips).to_have_text(["tiny-gpt2", "tiny-llama"])
        expect(page.locator("#models input:checked")).to_have_count(1)
        page.locator("#message").fill("Hi")
        page.locator("#send").click()
        expect(chips).to_have_text(["tiny-gpt2 loaded", "tiny-llama"])
