import json
import re
import subprocess

import pytest
from playwright.sync_api import expect

from tests.serving.http.conftest import HOSTILE_NAME, KEY
from tests.support import encoders, sight, speech, tiny
from tests.support.browser import launched, needs_chromium, phones_page
from tests.support.turns import TOOLS

pytestmark = needs_chromium


@pytest.fixture(scope="module")
def browser():
    with launched() as browser:
        yield browser


@pytest.fixture
def page(browser, server):
    with phones_page(browser, server.url) as page:
        yield page


def test_side_by_side_by_keyboard_with_a_curl_line_that_works(page, server, references):
    page.goto(f"{server.url}/playground")
    expect(page.get_by_label("Prompt")).to_be_focused()
    page.get_by_label("Send as a chat").uncheck()
    page.get_by_label("Prompt").focus()
    page.keyboard.type("it's <b>the</b> river")
    page.keyboard.press("Control+Enter")
    expect(page.locator("#answers")).to_have_attribute("aria-busy", "false")
    expect(page.locator("article h2")).to_have_text(["base", "one", "two"])
    expected = [
        references[name].text("it's <b>the</b> river", 64) for name in ("base", "one", "two")
    ]
    assert page.locator(".text").all_text_contents() == expected
    assert page.locator(".text *").count() == 0
    expect(page.locator(".stats").first).to_contain_text("first token")
    curl = page.locator("pre").nth(1).text_content()
    answer = subprocess.run(curl, shell=True, capture_output=True, check=True).stdout
    assert json.loads(answer) == [{"generated_text": expected[1]}]


def test_a_key_a_prefix_errors_and_stopping_on_a_narrow_screen(page, server):
    page.goto(f"{server.url}/guarded/playground")
    for key, message in (("wrong", "key is wrong"), (KEY, "")):
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
        expect(page.locator("#problem")).to_contain_text(message)
    page.get_by_label("Prompt").fill("one")
    page.get_by_label("Top p").fill("7")
    page.get_by_role("button", name="Generate").click()
    expect(page.locator("article .error").last).to_contain_text("top_p")
    expect(page.locator("article .error").first).to_be_in_viewport()
    expect(page.get_by_role("button", name="Stop")).to_be_in_viewport(ratio=1)
    expect(page.get_by_role("button", name="Copy")).to_have_count(0)
    expect(page.locator("article h2").last).to_have_text(HOSTILE_NAME)
    assert KEY not in page.locator("pre").last.text_content()

    page.get_by_label("Top p").fill("")
    page.get_by_role("button", name="Generate").click()
    page.keyboard.press("Escape")  # within the second that this application waits for a group
    expect(page.locator(".stats").last).to_contain_text("stopped")
    expect(page.get_by_role("button", name="Generate")).to_be_focused()
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 340


def generate(page, prompt):
    page.get_by_label("Prompt").fill(prompt)
    page.locator("#go").click()
    expect(page.locator("#answers")).to_have_attribute("aria-busy", "false")


@pytest.mark.parametrize("as_chat", [True, False])
def test_seeds_the_length_mark_copying_and_a_phones_view(page, server, as_chat):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.goto(f"{server.url}/playground")
    expect(page.get_by_label("Prompt")).to_be_focused()
    page.get_by_label("Send as a chat").set_checked(as_chat)
    page.get_by_label("Temperature").fill("2")
    page.get_by_label("Max new tokens").fill("9")
    generate(page, "one")
    expect(page.locator("article").first).to_be_in_viewport(ratio=1)
    assert page.locator("article").first.bounding_box()["y"] < 20
    expect(page.locator(".cut").first).to_be_visible()
    drawn = page.locator(".text").all_text_contents()
    page.get_by_role("button", name="Copy").first.click()
    expect(page.locator(".copy").first).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == drawn[0]

    shown = re.search(r"seed (\d+)", page.locator(".stats").first.text_content())[1]
    texts = []
    for seed in (shown, str(2**64 - 1), str(2**64 - 2)):  # the last two are one JavaScript number
        page.get_by_label("Seed").fill(seed)
        generate(page, "one")
        expect(page.locator(".stats").first).to_contain_text(f"seed {seed} ")
        assert f'"seed":{seed}}}' in page.locator(".curl").first.text_content()
        texts.append(page.locator(".text").all_text_contents())
    assert (texts[0], texts[1] != texts[2]) == (drawn, True)


def test_reasoning_and_tool_calls(page, server):
    page.goto(f"{server.url}/tools/playground")
    page.get_by_text("Tools", exact=True).click()
    page.get_by_label("A JSON list").fill("[{")
    page.get_by_label("Prompt").fill("hi")
    page.get_by_role("button", name="Generate").click()
    expect(page.locator("#problem")).to_contain_text("not valid JSON")
    page.get_by_label("A JSON list").fill(json.dumps(TOOLS))
    generate(page, "hi")
    expect(page.locator(".reasoning p")).to_have_text("Hmm")
    expect(page.locator(".text")).to_have_text("One moment.")
    expect(page.locator(".calls pre")).to_have_text(['weather({"city": "Köln"})', 'add({"n": 2})'])
    expect(page.locator(".cut")).to_be_hidden()


def test_a_classifier_shows_its_labels_under_an_alias_too(page, server, judge):
    page.goto(f"{server.url}/judge/playground")
    page.get_by_role("checkbox", name="moderator").check()
    generate(page, "one")
    best = judge[1].config.id2label[tiny.class_logits(judge[1], "one").argmax().item()]
    for card in (page.locator("article").nth(1), page.locator("article").last):
        expect(card.locator(".text")).to_have_text(re.compile(rf"^{best}: 0\.\d+"))
    expect(page.locator(".stats").last).to_contain_text("judge, version")
    assert page.locator("article .error").all_text_contents() == [""] * 4


def test_a_model_without_a_chat_template_is_sent_text(page, server):
    refusal = {"error": {"message": "messages: this model has no chat template."}}
    page.route("**/chat/completions", lambda route: route.fulfill(status=400, json=refusal))
    page.goto(f"{server.url}/playground")
    generate(page, "one")
    assert page.locator("article .error").all_text_contents() == [""] * 3
    expect(page.locator(".curl").first).to_contain_text('"inputs":"one"')


def test_what_has_no_effect_is_disabled_with_the_reason(page, server):
    page.goto(f"{server.url}/playground")
    page.get_by_text("Tools", exact=True).click()
    for field, reason in (
        ("Seed", "no effect at temperature 0"),
        ("A JSON list", "no way to call"),
    ):
        expect(page.get_by_label(field)).to_be_disabled()
        expect(page.get_by_text(reason)).to_be_visible()
    page.get_by_label("Temperature").fill("1")
    expect(page.get_by_label("Seed")).to_be_enabled()


def test_the_advice_for_a_long_prompt_can_be_followed(page, server):
    page.goto(f"{server.url}/playground")
    generate(page, "Z" * 600)
    expect(page.locator("article .error").first).to_contain_text("fill in “Keep last tokens”")
    page.get_by_label("Keep last tokens").fill("100")
    generate(page, "Z" * 600)
    assert page.locator("article .error").all_text_contents() == [""] * 3


def test_a_server_that_is_gone_is_named_and_the_prompt_is_kept(page, server):
    page.goto(f"{server.url}/playground")
    page.route("**/chat/completions", lambda route: route.abort())
    generate(page, "my long prompt")
    expect(page.locator("article .error").first).to_contain_text("cannot be reached")
    page.reload()
    expect(page.get_by_label("Prompt")).to_have_value("my long prompt")


def test_many_adapters_are_filtered_and_asked_six_at_a_time(page, server, http):
    info = http.get("/info").json() | {"adapter_names": [f"tenant-{n}" for n in range(30)]}
    held = []
    page.route("**/info", lambda route: route.fulfill(json=info))
    page.route("**/chat/completions", lambda route: held.append(route))
    page.goto(f"{server.url}/playground")
    page.get_by_label("Filter by name").fill("Tenant-2")
    boxes = page.locator("#models input:visible")
    expect(boxes).to_have_count(3 + 11)  # those that are chosen stay
    for box in boxes.all():
        box.check()
    page.get_by_label("Prompt").fill("one")
    page.locator("#go").click()
    expect(page.locator("article")).to_have_count(14)
    assert sum(map(bool, page.locator(".curl").all_text_contents())) == 6
    page.keyboard.press("Escape")
    expect(page.locator(".stats")).to_have_text(["stopped"] * 14)


def test_sliders_blend(page, server, http):
    page.goto(f"{server.url}/playground")
    expect(page.get_by_label("Prompt")).to_be_focused()
    page.get_by_label("Send as a chat").uncheck()
    page.get_by_text("Blend", exact=True).click()
    page.get_by_label("Weight of one").fill("0.7")
    page.get_by_label("Weight of two").fill("0.4")
    generate(page, "one")
    body = {"inputs": "one", "max_new_tokens": 64, "adapters": {"one": 0.7, "two": 0.4}}
    *others, blended = page.locator(".text").all_text_contents()
    assert blended == http.post("/", json=body).json()[0]["generated_text"]
    assert blended not in others
    expect(page.locator("article h2").last).to_have_text("0.7 one + 0.4 two")


def test_an_image(page, server, sighted, tmp_path):
    folder, processor = sighted
    picture = sight.picture(3)
    picture.save(tmp_path / "a.png")
    page.goto(f"{server.url}/sighted/playground")
    expect(page.locator("#go")).to_be_visible()
    page.get_by_label("Images").set_input_files(tmp_path / "a.png")
    expect(page.get_by_alt_text("A chosen image")).to_be_visible()
    page.get_by_label("Max new tokens").fill("6")
    generate(page, "what is it")
    ids, _ = sight.answer(sight.load(folder), processor, sight.question(picture, "what is it"))
    expected = processor.tokenizer.decode(ids, skip_special_tokens=True)
    assert page.locator(".text").all_text_contents() == [expected]


def test_each_adapter_of_an_encoder_is_asked_as_its_task_needs(page, server):
    page.goto(f"{server.url}/encoder/playground")
    expect(page.get_by_label("Documents")).to_be_visible()
    for box in page.locator("#models input").all():
        box.check()
    page.get_by_label("Documents").fill("a stone\nthe river")
    generate(page, "the river in the garden")
    names = page.locator("article h2").all_text_contents()
    texts = dict(zip(names, page.locator(".text").all_text_contents(), strict=True))
    assert page.locator("article .error").all_text_contents() == [""] * 7
    for name in ("base", "embedder", "ranker"):
        assert set(re.findall(r"^(.*): ", texts[name], re.MULTILINE)) == {"a stone", "the river"}
    assert len(re.findall(r"^(O|B-X|I-X): 0\.", texts["labeller"], re.MULTILINE)) == 3
    assert ": X 0." in texts["tagger"]
    for name, text in (("tagger", "the river in the garden\n"), ("reader", "a stone\nthe river\n")):
        card = page.locator("article").nth(names.index(name))
        assert card.locator(".marked").text_content() == text
        assert card.locator("mark").count()
    expect(page.get_by_label("Temperature")).to_be_hidden()


def test_a_cut_text_is_noted_and_own_labels_are_ranked(page, server):
    page.goto(f"{server.url}/encoder/playground")
    expect(page.get_by_label("Prompt")).to_be_focused()
    for box in page.locator("#models input").all():
        box.set_checked(box.get_attribute("value") == "embedder")
    generate(page, encoders.TEXTS[1] * 3)
    expect(page.locator(".cut")).to_have_text(re.compile(r"Only the first 64 of 1\d\d tokens"))
    expect(page.locator(".text")).to_contain_text("32 dimensions")
    page.get_by_role("checkbox", name="embedder").uncheck()
    page.get_by_role("checkbox", name="entailer").check()
    generate(page, "the river")
    page.get_by_label("Labels of your own").fill("water, stone")
    generate(page, "the river")
    assert {each.split(":")[0] for each in page.locator(".bar").all_text_contents()} == {
        "water",
        "stone",
    }


def test_a_recording_gives_a_transcript_with_times(page, server, http, tmp_path):
    (tmp_path / "a b.wav").write_bytes(speech.encoded(speech.sound(1.5)))
    page.goto(f"{server.url}/hearing/playground")
    expect(page.locator("#go")).to_be_visible()
    page.get_by_label("Recording").set_input_files(tmp_path / "a b.wav")
    page.locator("#go").click()
    expect(page.locator("#answers")).to_have_attribute("aria-busy", "false")
    curl = page.locator(".curl").last.text_content()
    reply = subprocess.run(curl, shell=True, capture_output=True, check=True, cwd=tmp_path).stdout
    first = json.loads(reply)["segments"][0]
    shown = f"0:0{first['start']:.1f}\N{EN DASH}0:0{first['end']:.1f} {first['text'].strip()}"
    assert shown in page.locator(".text").last.text_content()


def test_beams_in_order_and_one_run_for_two_presses(page, server, http):
    page.goto(f"{server.url}/playground")
    expect(page.get_by_label("Prompt")).to_be_focused()
    page.get_by_label("Send as a chat").uncheck()
    page.get_by_label("Beams").fill("3")
    page.get_by_label("Prompt").fill("one")
    page.locator("#go").press("Enter")
    page.keyboard.press("Enter")
    expect(page.locator("#answers")).to_have_attribute("aria-busy", "false")
    body = {"inputs": "one", "model": "base", "max_new_tokens": 64, "details": True}
    beams = http.post("/", json=body | {"num_beams": 3, "num_return_sequences": 3}).json()
    lines = (
        f"{n + 1}. ({e['details']['score']:.3f}) {e['generated_text']}\n"
        for n, e in enumerate(beams)
    )
    assert page.locator(".text").first.text_content() == "".join(lines)


def test_a_reload_keeps_the_form_and_a_blend_can_answer_alone(page, server):
    page.goto(f"{server.url}/playground")
    page.get_by_text("Blend", exact=True).click()
    page.get_by_label("Weight of one").fill("0.7")
    page.get_by_label("Weight of two").fill("-0.3")
    page.get_by_label("Max new tokens").fill("1")
    for box in page.locator("#models input").all():
        box.uncheck()
    page.reload()
    generate(page, "one")
    expect(page.locator("article h2")).to_have_text(["0.7 one \N{MINUS SIGN} 0.3 two"])
    expect(page.locator(".stats")).to_contain_text(re.compile(r"\b1 token\b"))


def test_a_key_with_curly_quotes_is_wrong(page, server):
    page.goto(f"{server.url}/guarded/playground")
    page.get_by_label("API key").fill(f"\N{LEFT DOUBLE QUOTATION MARK}{KEY}")
    page.keyboard.press("Enter")
    expect(page.locator("#problem")).to_have_text("That API key is wrong.")


def test_a_wide_image_fits_and_can_be_removed(page, server, tmp_path):
    sight.picture(1).resize((1600, 200)).save(tmp_path / "wide.png")
    (tmp_path / "notes.txt").write_text("words")
    page.goto(f"{server.url}/sighted/playground")
    expect(page.locator("#go")).to_be_visible()
    page.get_by_label("Images").set_input_files([tmp_path / "wide.png", tmp_path / "notes.txt"])
    expect(page.locator("#problem")).to_contain_text("notes.txt is no image")
    assert page.evaluate("document.documentElement.scrollWidth") <= 340
    page.get_by_role("button", name="Remove wide.png").click()
    generate(page, "one")
    assert "image_url" not in page.locator(".curl").text_content()


@pytest.mark.parametrize("prefix", ["", "/encoder"])
def test_the_api_page_needs_no_other_host(page, server, prefix):
    page.goto(f"{server.url}{prefix}/docs")
    expect(page.get_by_text("Embed texts", exact=True)).to_be_visible()
