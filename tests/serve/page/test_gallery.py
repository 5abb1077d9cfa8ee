"""The grid, the large view, and each picture's actions."""

import io
import shutil
import threading
from pathlib import Path

import numpy as np
import tiny
from PIL import Image
from playwright.sync_api import expect
from serving import TOKEN, in_process, shared_demo

from .acts import act, button, captions, drag, field, fill, finished, pixels_of, record_of, send

RELEASED = Path(__file__).parent.parent / "released_gallery"


def test_drawing_from_the_keyboard_and_each_action(visit, server, gallery):
    page, prompt = visit(server), 'a red circle <img src=x onerror="boom()">\n"seed": 5'
    page.keyboard.type(prompt)
    fill(page, seed=2**63 - 1)
    page.keyboard.press("Control+Enter")
    first = finished(page, gallery, 1)
    assert record_of(first)["prompt"] == captions(page).text_content() == prompt
    expect(page.locator("figure .settings")).to_have_text(f"128×128 · seed {2**63 - 1} · steps 8")

    actions = page.locator("figure .actions")
    expect(actions).to_have_css("opacity", "0")
    page.get_by_label("Favourites").press("Tab")
    expect(actions).to_have_css("opacity", "1")
    for _ in range(5):
        page.keyboard.press("Tab")
    with page.expect_download() as download:
        page.keyboard.press("Enter")
    assert download.value.suggested_filename.startswith("a-red-circle-img")
    assert download.value.path().read_bytes() == first.read_bytes()

    button(page, "16:9").click()
    send(page, "a blue square", seed="", n=2, steps=1)
    assert Image.open(finished(page, gallery, 3)).size == (160, 96)
    act(page, "Reuse", 2)
    page.keyboard.press("Control+Enter")
    assert finished(page, gallery, 4).read_bytes() == first.read_bytes()

    act(page, "Enlarge")
    assert tiny.psnr(Image.open(finished(page, gallery, 5)).resize((128, 128)), Image.open(first), 255) > 30
    expect(page.locator("figure .settings").first).to_contain_text("256×256 · enlarged ×2 · seed")
    expect(page.get_by_role("note")).to_contain_text("without refining")

    act(page, "Vary", 2, click_count=2)
    send(page, "the last", steps=1)
    expect(captions(page).nth(0)).to_have_text("the last")
    assert [record_of(file).get("variation") for file in sorted(gallery.glob("*.png"))[5:]] == [0.2, None]


def test_a_released_gallery_in_two_tabs_and_an_edit_beside_its_source(visit, gallery):
    shutil.copytree(RELEASED, gallery, dirs_exist_ok=True)
    edit, starred = (record_of(file) for file in sorted(gallery.glob("*.png"), reverse=True))
    with in_process(shared_demo, gallery=gallery) as server:
        page, other = visit(server, has_clock=True), visit(server, color_scheme="dark")
        expect(captions(other)).to_have_text([edit["prompt"], starred["prompt"]])
        expect(other.locator("#form")).to_have_css("background-color", "rgb(29, 31, 36)")
        other.locator(".open").first.click()
        button(other, "Compare with its source").click()
        source = Image.open(io.BytesIO(pixels_of(other.locator("#source:visible")))).convert("RGB")
        assert np.array_equal(source, Image.open(gallery / ".sources" / edit["init_image"]["sha256"]))
        drag(other, other.locator("#divider"), (0.5, 0.5), (0.9, 0.5))
        assert other.locator("#before").bounding_box()["width"] > 0.85 * other.locator("#large").bounding_box()["width"]

        act(page, "Favourite")
        expect(button(other.locator("#viewer"), "Favourite")).to_have_attribute("aria-pressed", "true")
        act(page, "Delete", click_count=2, delay=200)
        expect(other.locator("#viewer")).to_be_hidden()
        expect(captions(other)).to_have_text([starred["prompt"]])
        button(page, "Undo delete").click()
        expect(captions(other)).to_have_count(2)
        expect(page.get_by_text("Picture deleted")).to_be_hidden()

        other.locator(".open").first.click()
        other.keyboard.press("ArrowRight")
        expect(other.locator("#large-prompt")).to_have_text(starred["prompt"])
        expect(button(other, "Compare with its source")).to_be_hidden()
        next(gallery.glob("*-2.png")).unlink()
        other.keyboard.press("ArrowLeft")
        expect(other.locator("#viewer").get_by_role("alert")).to_have_text("There is no such picture")
        expect(other.locator("#large")).to_be_hidden()

        act(page, "Delete", 1)
        expect(page.get_by_text("Picture deleted")).to_be_visible()
        page.clock.fast_forward("00:11")
        assert page.get_by_text("Picture deleted").is_hidden()


def test_searching_and_older_pictures(visit, server, gallery):
    for index in range(60):
        Image.new("RGB", (8, 8)).save(gallery / f"20200101-114242-{index:06}-{index + 100}.png")
    page = visit(server)
    search, cards, empty = page.get_by_label("Search"), page.locator("figure"), page.locator("#empty")
    search.fill("100")
    expect(cards).to_have_count(1)
    act(page, "Delete")
    expect(empty).to_have_text("No picture matches this search.")
    search.fill("")
    expect(cards).to_have_count(48)
    with page.expect_response(lambda response: "changes" in response.url and bool(response.json()["pictures"])):
        button(page, "Undo delete").click()
    button(page, "Older pictures").click()
    expect(cards).to_have_count(60)

    search.fill("42")
    expect(cards).to_have_count(0)
    send(page, "another seed", seed=421, steps=1)
    expect(button(page, "View the finished picture")).to_be_visible()
    send(page, "that seed", seed=42)
    expect(captions(page)).to_have_text(["that seed"])
    page.get_by_label("Favourites").check()
    search.fill("")
    send(page, "not starred")
    button(page, "View the finished picture").click()
    expect(page.locator("#large-prompt")).to_have_text("not starred")
    expect(empty).to_have_text("There are no favourites yet.")
    button(page.locator("#viewer"), "Favourite").click()
    expect(captions(page)).to_have_text(["not starred"])


def test_undo_keeps_both_pictures_of_one_name(visit, server, gallery):
    Image.new("RGB", (8, 8)).save(gallery / "holiday.png")
    page = visit(server)
    act(page, "Delete")
    expect(page.locator("#empty")).to_have_text("There are no pictures here yet.")
    expect(page.locator("figure")).to_have_count(0)
    Image.new("RGB", (16, 16)).save(gallery / "holiday.png")
    button(page, "Undo delete").click()
    expect(captions(page).filter(has_text="holiday-2.png")).to_have_count(1)
    assert [Image.open(gallery / name).size for name in ("holiday-2.png", "holiday.png")] == [(8, 8), (16, 16)]


def test_a_key_and_a_server_that_freezes_goes_and_returns(visit, gallery):
    Image.new("RGB", (8, 8)).save(gallery / "holiday.png")
    with in_process(shared_demo, gallery=gallery, api_key="secret") as server:
        page = visit(server, "locked", has_clock=True)
        status, alert, thumbnail = page.get_by_role("status"), page.get_by_role("alert"), page.locator("figure img")
        expect(alert).to_have_text("The API key is missing or wrong")
        expect(page.locator("#empty")).to_be_hidden()
        page.route("**/*small=true", lambda route: route.abort())
        page.get_by_label("API key").fill("secret")
        expect(captions(page)).to_have_text(["holiday.png"])
        expect(alert).to_be_hidden()

        thawed = threading.Event()
        with page.expect_request("**/changes?*"):
            server.uvicorn.servers[0].get_loop().call_soon_threadsafe(server.queue.changes.announce)
        server.uvicorn.servers[0].get_loop().call_soon_threadsafe(thawed.wait, 60)
        for _ in range(2):  # The first may fall between two of the page's requests.
            page.clock.fast_forward("00:09")
        expect(status).to_have_text("not answering")
        thawed.set()
    send(page, "a red circle")
    expect(alert).to_contain_text("cannot be reached")
    expect(thumbnail).to_be_hidden()
    page.unroute_all()

    with in_process(shared_demo, gallery=gallery, api_key="secret", port=server.http.base_url.port):
        expect(thumbnail).to_have_js_property("naturalWidth", 8)
        expect(status).to_have_text("ready")
        expect(alert).to_be_hidden()
        expect(field(page, "prompt")).to_have_value("a red circle")


def test_the_gallery_opens_only_with_its_link_and_a_bookmark_survives_a_restart(browser, gallery):
    Image.new("RGB", (8, 8)).save(gallery / "holiday.png")
    with browser.new_context() as profile:
        page, addresses = profile.new_page(), []
        page.on("request", lambda request: addresses.append(request.url + request.headers.get("referer", "")))
        pictures = page.locator("figure")
        with in_process(shared_demo, gallery=gallery) as server:
            page.goto(server.url)
            expect(page.get_by_role("alert")).to_contain_text("open the link that zimage serve printed")
            for absent in (pictures, page.get_by_label("API key"), page.locator("#empty")):
                expect(absent).to_be_hidden()
            page.goto(f"{server.url}/#token={TOKEN}")
            expect(pictures).to_have_count(1)
            expect(page.get_by_role("alert")).to_be_hidden()
            assert (page.url, profile.cookies()) == (f"{server.url}/", [])
            page.goto(f"{server.url}/#token=wrong")
            server.http.put(
                "/gallery/pictures/holiday.png/favourite?favourite=true", headers={"X-Gallery-Token": TOKEN}
            )
            expect(page.get_by_role("alert")).to_contain_text("This gallery is private")

        with in_process(shared_demo, gallery=gallery, port=server.http.base_url.port):
            page.reload()
            expect(pictures).to_have_count(1)
            with in_process(shared_demo, gallery=gallery) as on_another_port:
                page.goto(on_another_port.url)
                expect(page.get_by_role("alert")).to_contain_text("This gallery is private")
        assert not any(TOKEN in address for address in addresses)
