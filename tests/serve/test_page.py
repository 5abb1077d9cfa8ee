"""The page, in Chromium."""

import io
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import tiny
from PIL import Image, PngImagePlugin
from playwright.sync_api import expect, sync_playwright
from serving import TOKEN, demo, in_process, until
from tiny import placed, spelled

from zimage import ZImagePipeline
from zimage.model.dit import DiT
from zimage.pictures.metadata import read_metadata
from zimage.serve.page_routes import PREVIEWS

BROWSER = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
pytestmark = pytest.mark.skipif(not BROWSER, reason="needs Chromium on the PATH, or in CHROMIUM")
expect.set_options(timeout=30_000)
PHONE = {"viewport": {"width": 390, "height": 720}, "has_touch": True}


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def server(tmp_path):
    with in_process(demo, gallery=tmp_path / "gallery") as server:
        server.http.headers["X-Gallery-Token"] = TOKEN
        yield server


@pytest.fixture
def visit(browser):
    pages = []

    def open_page(server, **options):
        pages.append(page := browser.new_page(**options))
        page.faults = []
        page.on("pageerror", lambda error: page.faults.append(error))
        page.on(
            "request",
            lambda request: request.url.startswith((server.url, "blob:", "data:")) or page.faults.append(request.url),
        )
        page.goto(f"{server.url}/#token={TOKEN}")
        expect(page.get_by_role("status")).to_have_text("ready")
        return page

    yield open_page
    for page in pages:
        page.close()
        assert page.faults == []


@pytest.fixture
def steps(monkeypatch):
    """Each step waits for a release of this semaphore."""
    allowed, forward = threading.Semaphore(0), DiT.__call__
    monkeypatch.setattr(DiT, "__call__", lambda *arguments: allowed.acquire(timeout=60) and forward(*arguments))
    yield allowed
    allowed.release(1000)


def button(page, name):
    return page.get_by_role("button", name=name, exact=name != "Draw").first


def field(page, name):
    return page.locator(f"#form [name={name}]")


def finished(page, count):
    """The newest picture's file, once there are so many."""
    expect(page.locator("figure")).to_have_count(count)
    with page.expect_download() as download:
        button(page, "Download").press("Enter")
    return download.value.path()


def draw(page, prompt, count):
    field(page, "prompt").fill(prompt)
    button(page, "Draw").click()
    return finished(page, count)


def png(picture, **options):
    picture.save(buffer := io.BytesIO(), "PNG", **options)
    return buffer.getvalue()


def send(page, data, name="photo.png", kind="drop", text=""):
    page.evaluate(
        """([bytes, name, kind, text]) => {
            const data = new DataTransfer();
            data.items.add(new File([new Uint8Array(bytes)], name));
            data.setData("text/plain", text);
            const Kind = kind === "drop" ? DragEvent : ClipboardEvent;
            document.dispatchEvent(new Kind(kind, { dataTransfer: data, clipboardData: data }));
        }""",
        [list(data), name, kind, text],
    )


def changed(file, photo):
    return (np.asarray(Image.open(file)) != np.asarray(photo)).any(-1)


def test_drawing_from_the_keyboard_and_each_action(visit, server):
    page, prompt = visit(server), 'a red circle <img src=x onerror="boom()"> "seed": 5'
    page.keyboard.type(prompt)
    for key in ("Tab", "Tab", "Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    field(page, "seed").fill(str(2**63 - 1))
    page.keyboard.press("Control+Enter")
    first = finished(page, 1)
    expect(page.locator("figure .prompt")).to_have_text(prompt)
    expect(page.locator("figure .settings")).to_contain_text(f"160×96 · seed {2**63 - 1} · steps 8")
    with page.expect_download() as download:
        button(page, "Download").click()
    assert download.value.suggested_filename.startswith("a-red-circle-img")

    for name, value in (("seed", ""), ("n", "2"), ("width", "40")):
        field(page, name).fill(value)
    assert Image.open(draw(page, "a blue square", 3)).size == (40, 96)
    page.get_by_text("Reuse").last.click()
    page.keyboard.press("Control+Enter")
    assert finished(page, 4).read_bytes() == first.read_bytes()
    button(page, "Vary").click()
    assert read_metadata(finished(page, 5)).record["variation"] == 0.2
    button(page, "Enlarge").click()
    assert Image.open(finished(page, 6)).size == (320, 192)
    button(page, "Edit").click()
    expect(page.get_by_alt_text("The photo to edit")).to_have_js_property("naturalWidth", 320)


def test_nothing_is_lost_and_the_gallery_can_be_worked_in(visit, tmp_path):
    with in_process(demo, gallery=tmp_path, api_key="secret") as server:
        page = visit(server)
        expect(page.get_by_role("alert")).to_have_text("The API key is missing or wrong")
        field(page, "prompt").fill("a red circle")
        place = button(page, "Draw").bounding_box()
        page.get_by_label("API key").fill("secret")
        page.mouse.click(place["x"] + 9, place["y"] + 9)
        finished(page, 1)
        assert button(page, "Draw").bounding_box() == place
        page.get_by_text("More").click()
        field(page, "sampler").select_option("DPM++ 2M")
        draw(page, "a blue square", 2)
        button(page, "Favourite").click()
        send(page, png(tiny.photo(64, 64)))
        page.get_by_label("Mask", exact=True).click()
        assert server.images.generate(prompt="not kept", size="16x16").data
        assert server.http.get("/gallery/pictures").status_code == 401
    expect(page.get_by_role("status")).to_have_text("not reachable")
    button(page, "Draw").click()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")

    with in_process(demo, gallery=tmp_path, api_key="secret", port=server.http.base_url.port):
        page.reload()
        prompts = page.locator("figure .prompt")
        expect(prompts).to_have_text(["a blue square", "a red circle"])
        button(page, "Resume").click()
        assert {"mask", "sampler"} <= read_metadata(finished(page, 3)).record.keys()
        button(page, "Draw").click()
        assert {"mask", "sampler"} <= read_metadata(finished(page, 4)).record.keys()
        button(page, "Delete").click()
        expect(prompts).to_have_count(3)
        button(page, "Delete").click()
        expect(prompts).to_have_count(2)
        page.get_by_label("Search").fill("RED")
        expect(prompts).to_have_text(["a red circle"])
        page.get_by_label("Search").fill("")
        page.get_by_label("Favourites").check()
        expect(prompts).to_have_text(["a blue square"])
        page.get_by_label("Favourites").uncheck()
        expect(prompts).to_have_count(2)
        button(page, "View large").click()
        page.keyboard.press("ArrowRight")
        expect(page.locator("#large")).to_have_attribute("alt", "a red circle")
        page.keyboard.press("Escape")
        button(page, "Undo delete").click()
        expect(prompts).to_have_count(3)
    assert len(list(tmp_path.glob("*.png"))) == 3


def test_the_gallery_opens_only_with_its_link_and_a_bookmark_survives_a_restart(browser, tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "holiday.png")
    with browser.new_context() as profile:
        page, addresses = profile.new_page(), []
        page.on("request", lambda request: addresses.append(request.url + request.headers.get("referer", "")))
        pictures = page.locator("figure")
        with in_process(demo, gallery=tmp_path) as server:
            page.goto(server.url)
            expect(page.get_by_role("alert")).to_contain_text("open the link that zimage serve printed")
            for absent in (pictures, page.get_by_label("API key"), page.get_by_text("no pictures")):
                expect(absent).to_be_hidden()
            page.goto(f"{server.url}/#token={TOKEN}")
            expect(pictures).to_have_count(1)
            expect(page.get_by_role("alert")).to_be_hidden()
            assert (page.url, profile.cookies()) == (f"{server.url}/", [])
            page.goto(f"{server.url}/#token=wrong")
            expect(page.get_by_role("alert")).to_contain_text("This gallery is private")

        with in_process(demo, gallery=tmp_path, port=server.http.base_url.port):
            page.reload()
            expect(pictures).to_have_count(1)
            with in_process(demo, gallery=tmp_path) as on_another_port:
                page.goto(on_another_port.url)
                expect(page.get_by_role("alert")).to_contain_text("This gallery is private")
        assert not any(TOKEN in address for address in addresses)


def test_undo_keeps_both_pictures_of_one_name(visit, server, tmp_path):
    holiday = tmp_path / "gallery/holiday.png"
    Image.new("RGB", (8, 8)).save(holiday)
    page = visit(server)
    button(page, "Delete").click()
    expect(page.locator("figure")).to_have_count(0)
    Image.new("RGB", (16, 16)).save(holiday)
    button(page, "Undo delete").click()
    expect(page.locator("figure .prompt")).to_have_text("holiday-2.png")
    assert (Image.open(finished(page, 1)).size, Image.open(holiday).size) == ((8, 8), (16, 16))


def test_reuse_brings_back_the_photo_and_the_mask_or_their_absence(visit, server):
    page, photo = visit(server), tiny.photo(256, 192)
    plain = draw(page, "a red circle", 1).read_bytes()
    send(page, png(photo))
    page.get_by_label("Mask", exact=True).click()
    edited = draw(page, "a blue square", 2)
    expect(page.locator("figure .settings").first).to_contain_text("256×192")
    for count, (spoil, index, expected) in enumerate(
        [("Clear mask", -2, edited.read_bytes()), ("Remove photo", -2, edited.read_bytes()), ("Undo", -1, plain)], 3
    ):
        button(page, spoil).click()
        page.get_by_text("Reuse").nth(count - 1 + index).click()
        button(page, "Draw").click()
        assert finished(page, count).read_bytes() == expected


def test_a_masks_file_with_its_marks_and_its_blur(visit, server):
    page, photo, subject = visit(server), tiny.photo(64, 48), tiny.box_mask((64, 48), (16, 16, 40, 32))
    strokes, cut_out = Image.new("RGB", photo.size, "red"), photo.copy()

    def choose(picture):
        picture.putalpha(subject)
        file = {"name": "mask.png", "mimeType": "image/png", "buffer": png(picture)}
        page.get_by_label("Choose a mask's file").set_input_files(file)

    send(page, png(photo))
    expect(page.get_by_alt_text("The photo to edit")).to_be_visible()
    choose(cut_out)
    expect(page.get_by_label("Mask blur")).to_have_value("0")
    assert np.array_equal(changed(draw(page, "a red circle", 1), photo), np.asarray(subject) == 0)

    choose(strokes)
    expect(page.get_by_role("alert")).to_contain_text("mask marks opaque or mask marks clear")
    page.get_by_label("Mask marks").select_option("opaque")
    assert np.array_equal(changed(draw(page, "a red circle", 2), photo), np.asarray(subject) > 0)


def test_the_editor_on_a_phone(visit, server):
    page, photo = visit(server, **PHONE), tiny.photo(256, 256)
    (holed := photo.convert("RGBA")).paste((0, 0, 0, 0), (0, 0, 20, 20))
    send(page, png(holed))
    mask = page.get_by_label("Mask", exact=True)
    mask.click(button="right")
    box, touch = mask.bounding_box(), page.context.new_cdp_session(page)
    fingers = [{"x": box["x"] + x, "y": box["y"] + box["height"] / 2, "id": x} for x in (100, 200)]
    for kind, points in (("touchStart", fingers[:1]), ("touchStart", fingers), ("touchEnd", [])):
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    assert "mask" not in read_metadata(draw(page, "a red circle", 1)).record

    send(page, png(photo))
    expect(page.get_by_alt_text("The photo to edit")).to_be_visible()
    page.wait_for_timeout(300)
    mask.tap()
    mask.tap(position={"x": 40, "y": 40})
    button(page, "Undo").click()
    mask.tap(position={"x": 300, "y": 40})
    page.get_by_label("Eraser").check()
    page.get_by_label("Brush").fill("30")
    mask.tap(position={"x": 300, "y": 40})
    send(page, b"some notes", "notes.txt")
    expect(page.get_by_role("alert")).to_contain_text("notes.txt is not a picture")
    send(page, png(tiny.photo(32, 32)), kind="paste", text="copied words")
    page.get_by_label("Only masked").check()
    different = changed(draw(page, "a red circle", 2), photo)
    assert (different[120:136, 120:136].all(), different[:64].any()) == (True, False)

    page.get_by_label("Only masked").uncheck()
    page.get_by_label("Outpaint").fill("64, 0, 0, 0")
    assert Image.open(draw(page, "a red circle", 3)).size == (320, 256)
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_the_queue(visit, server, steps, monkeypatch):
    monkeypatch.setitem(PREVIEWS, "preview_gap", 0)
    page = visit(server, **PHONE)
    field(page, "prompt").fill("one")
    button(page, "Draw").dblclick()
    for prompt in ("two", "three"):
        field(page, "prompt").fill(prompt)
        page.keyboard.press("Control+Enter")
    jobs = page.locator("#queue article")
    expect(jobs.locator(".prompt")).to_have_text(["one", "two", "three"])
    steps.release(3)
    expect(jobs.first).to_contain_text("Step 3 of 8")
    for part in (jobs.first.locator("img"), jobs.first.locator(".state")):
        expect(part).to_be_in_viewport(ratio=1)
    jobs.nth(1).get_by_text("Stop").click()
    until(lambda: server.state.metrics.requests.labels(499)._value.get())
    field(page, "seed").fill("77")
    steps.release(100)
    expect(page.locator("figure .prompt")).to_have_text(["three", "one"])
    expect(field(page, "seed")).to_have_value("77")


@pytest.mark.parametrize(("variation", "counter"), [("", "seed"), ("0.3", "variation_seed")])
def test_a_reload_only_pauses_the_queue(visit, server, steps, tmp_path, variation, counter):
    page = visit(server)
    page.on("dialog", lambda dialog: dialog.accept())
    page.get_by_text("More").click()
    send(page, png(tiny.photo(32, 32)))
    expect(page.get_by_alt_text("The photo to edit")).to_be_visible()
    jobs = page.locator("#queue article")
    for name, value in {"steps": "1", "strength": "1", "variation": variation}.items():
        field(page, name).fill(value)
    for index, (prompt, count) in enumerate([("one", "3"), ("dropped", ""), ("two", "")]):
        field(page, "prompt").fill(prompt)
        field(page, "n").fill(count)
        page.keyboard.press("Control+Enter")
        expect(jobs).to_have_count(index + 1)
    button(page, "Remove photo").click()
    jobs.nth(1).get_by_text("Stop").click()
    steps.release()
    finished(page, 1)

    page.reload()
    expect(jobs.locator(".prompt")).to_have_text(["one", "two"])
    expect(jobs.locator(".state")).to_have_text(["Paused", "Paused"])
    until(lambda: server.state.metrics.requests.labels(499)._value.get() == 3)
    steps.release(100)
    button(page, "Resume").click()
    expect(page.locator("figure")).to_have_count(4)
    expect(page.locator("#queue")).to_be_hidden()
    records = [read_metadata(file).record for file in (tmp_path / "gallery").glob("*.png")]
    assert all("init_image" in record for record in records)
    ones = [record for record in records if record["prompt"] == "one"]
    first, *others = sorted(record.get(counter, 0) for record in ones)
    assert others == [first + 1, first + 2]
    assert len({record["seed"] for record in ones}) == (1 if variation else 3)
    assert stored_jobs(page) == 0


def test_a_stream_that_fails_after_its_last_picture_leaves_nothing_to_resume(visit, server):
    page = visit(server)
    events = server.http.post("/gallery/draw", files={"prompt": (None, "a red circle")}).text
    page.route("**/draw", lambda route: route.fulfill(body=f"{events}data: {{broken\n\n"))
    field(page, "prompt").fill("a red circle")
    button(page, "Draw").click()
    finished(page, 1)
    expect(page.locator("#queue")).to_be_hidden()
    until(lambda: stored_jobs(page) == 0)


def stored_jobs(page):
    return page.evaluate("import('./page/storage.js').then(({ loadAll }) => loadAll('job ')).then((all) => all.length)")


def test_another_tab_leaves_the_queue_alone_until_the_first_is_closed(browser, server, steps):
    with browser.new_context() as profile:
        first, second = profile.new_page(), profile.new_page()
        first.goto(f"{server.url}/#token={TOKEN}")
        field(first, "prompt").fill("one")
        button(first, "Draw").click()
        until(lambda: stored_jobs(first))
        second.goto(server.url)
        assert stored_jobs(second) == 1
        expect(second.locator("#queue")).to_be_hidden()
        first.close()
        second.reload()
        expect(second.locator("#queue .state")).to_have_text("Paused")


@pytest.mark.parametrize(("gap", "previews"), [(0, 3), (3600, 0)])
def test_a_quick_picture_gets_no_previews(server, monkeypatch, gap, previews):
    monkeypatch.setitem(PREVIEWS, "preview_gap", gap)
    events = server.http.post("/gallery/draw", files={"prompt": (None, "a red circle")}).text
    assert [events.count(f"event: {name}") for name in ("step", "preview", "picture")] == [8, previews, 1]


def test_a_dropped_picture_offers_its_settings(visit, server):
    page = visit(server)
    own = draw(page, "a red circle", 1).read_bytes()
    (chunks := PngImagePlugin.PngInfo()).add_text(
        "parameters", "a cat\nSteps: 3, Sampler: Euler a, Seed: 12, Size: 32x48"
    )
    send(page, png(Image.new("RGB", (8, 8)), pnginfo=chunks))
    button(page, "Use its settings").click()
    expect(field(page, "sampler")).to_have_value("euler_ancestral")
    send(page, own)
    button(page, "Use its settings").click()
    expect(field(page, "prompt")).to_have_value("a red circle")
    button(page, "Draw").click()
    assert finished(page, 2).read_bytes() == own


def test_errors_in_the_pages_words_loras_and_a_control_image(visit, deep, tmp_path):
    tiny.save(tmp_path / "<b>film.safetensors", spelled(tiny.make_lora(deep[0])))

    def small():
        pipe = placed(
            ZImagePipeline.from_pretrained(deep[1], controlnet=tiny.control_net("1", tmp_path / "net")[1]), "cpu"
        )
        object.__setattr__(pipe.engine._model.checkpoint, "default_size", 32)
        return pipe

    with in_process(small, lora_dir=tmp_path, gallery=tmp_path / "gallery", metadata=False) as server:
        page = visit(server)
        page.get_by_text("More").click()
        for name, value, message in [
            ("steps", "", "There is no prompt"),
            ("steps", "1e", "Steps '1e' is not a whole"),
            ("sigmas", "1", ""),
        ]:
            field(page, name).fill(value)
            if message:
                button(page, "Draw").click()
                expect(page.get_by_role("alert")).to_contain_text(message)
        field(page, "steps").fill("")
        field(page, "prompt").fill("a secret cat")
        page.get_by_label("Cache").check()
        button(page, "Draw").click()
        expect(page.get_by_role("alert")).to_contain_text("try progressive instead")
        expect(page.locator("#queue")).to_be_hidden()
        page.get_by_label("Cache").uncheck()
        page.get_by_label("<b>film", exact=True).check()
        page.get_by_label("Strength of").fill("0,5")
        tiny.photo(48, 16).save(tmp_path / "edges.png")
        page.get_by_label("Choose edges").set_input_files(tmp_path / "edges.png")
        expect(page.get_by_alt_text("The control image")).to_be_visible()
        finished_picture = draw(page, "a secret cat", 1)
        expect(page.locator("figure .settings")).to_contain_text("<b>film 0.5")
        assert Image.open(finished_picture).size == (48, 16)
    assert not any(b"secret" in path.read_bytes() for path in Path(tmp_path, "gallery").rglob("*") if path.is_file())
    assert not list((tmp_path / "gallery/.sources").iterdir())
