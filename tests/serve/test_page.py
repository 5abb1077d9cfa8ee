"""The page, in Chromium."""

import os
import shutil

import numpy as np
import pytest
import tiny
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from serving import demo, in_process
from tiny import placed, spelled

from zimage import ZImagePipeline
from zimage.pictures.metadata import read_metadata

BROWSER = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
pytestmark = pytest.mark.skipif(not BROWSER, reason="needs Chromium on the PATH, or in CHROMIUM")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture(scope="module")
def server():
    with in_process(demo) as server:
        yield server


def visit(browser, server, **options):
    page = browser.new_page(**options)
    page.faults = []
    page.on("pageerror", lambda error: page.faults.append(error))
    page.on(
        "request",
        lambda request: request.url.startswith((server.url, "blob:", "data:")) or page.faults.append(request.url),
    )
    page.goto(server.url)
    expect(page.get_by_role("status")).to_have_text("ready")
    return page


def finished(page, count):
    """The newest picture's file, once there are so many."""
    expect(page.get_by_text("Download")).to_have_count(count)
    expect(page.get_by_text("Download").first).to_be_visible()
    with page.expect_download() as download:
        page.get_by_text("Download").first.press("Enter")
    assert page.faults == []
    return download.value.path()


def test_drawing_from_the_keyboard(browser, server):
    page, prompt = visit(browser, server), 'a red circle <img src=x onerror="boom()"> "seed": 5'
    page.evaluate("""() => {
        window.sources = new Set();
        new MutationObserver((changes) => changes.forEach((change) => sources.add(change.target.src)))
            .observe(document.body, { subtree: true, attributeFilter: ["src"] });
    }""")
    page.keyboard.type(prompt)
    for key in ("Tab", "ArrowRight", "ArrowRight", "ArrowRight", "Tab"):
        page.keyboard.press(key)
    page.keyboard.type(str(2**63 - 1))
    page.keyboard.press("Control+Enter")
    first = finished(page, 1)
    assert page.evaluate("sources.size") > 1, "there was no preview"
    assert Image.open(first).size == (160, 96)
    expect(page.locator("figure .prompt")).to_have_text(prompt)
    expect(page.locator("figure .settings")).to_contain_text(f"160×96 · seed {2**63 - 1} · 8 steps")

    page.get_by_label("Lock seed").uncheck()
    page.get_by_label("Prompt", exact=True).fill("a blue square")
    page.get_by_role("button", name="Draw").click()
    assert read_metadata(finished(page, 2))[2]["seed"] != 2**63 - 1
    page.get_by_text("Reuse").last.click()
    page.keyboard.press("Control+Enter")
    assert finished(page, 3).read_bytes() == first.read_bytes()


@pytest.mark.parametrize("by", ["pointer", "keys"])
def test_a_dropped_photo_and_a_mask_on_a_phone(browser, server, tmp_path, by):
    page, photo = visit(browser, server, viewport={"width": 360, "height": 740}, has_touch=True), tiny.photo(256, 256)
    photo.save(tmp_path / "photo.png")
    page.evaluate(
        """(bytes) => {
            const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File([new Uint8Array(bytes)], "photo.png"));
            document.dispatchEvent(new DragEvent("drop", { dataTransfer }));
        }""",
        list((tmp_path / "photo.png").read_bytes()),
    )
    page.get_by_label("Prompt", exact=True).fill("a red circle")
    if by == "pointer":
        page.get_by_label("Mask").tap()
    else:
        page.get_by_label("Mask").press("Shift+ArrowRight")
    page.get_by_role("button", name="Draw").tap()
    changed = (np.asarray(Image.open(finished(page, 1))) != np.asarray(photo)).any(-1)
    assert changed[120:136, 120:136].all()
    assert not changed[:64].any()
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_errors_in_words_a_key_and_loras(browser, folder, reference, tmp_path):
    tiny.save(tmp_path / "<b>film.safetensors", spelled(tiny.make_lora(reference)))

    def small():
        pipe = placed(ZImagePipeline.from_pretrained(folder), "cpu")
        object.__setattr__(pipe.engine.checkpoint, "default_size", 32)
        return pipe

    with in_process(small, lora_dir=tmp_path, api_key="secret") as server:
        page = visit(browser, server)
        expect(page.get_by_role("alert")).to_have_text("The API key is missing or wrong")
        page.get_by_label("API key").fill("secret")
        page.get_by_label("API key").press("Tab")
        page.get_by_label("<b>film", exact=True).check()
        page.get_by_label("Strength of").fill("0.5")
        page.get_by_role("button", name="Draw").click()
        expect(page.get_by_role("alert")).to_contain_text("There is no prompt")
        page.get_by_label("Prompt", exact=True).fill("a cat")
        page.get_by_role("button", name="Draw").click()
        assert read_metadata(finished(page, 1))[2]["loras"][0]["strength"] == 0.5
    page.get_by_role("button", name="Draw").click()
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
