"""Live, and the sliders and LoRAs that it follows."""

import io
import json

import numpy as np
import tiny
from PIL import Image
from playwright.sync_api import expect
from safetensors.torch import save_file
from serving import in_process, until
from tiny import placed, spelled

from zimage import ZImagePipeline

from .acts import button, captions, changed, drag, drop, field, fill, finished, open_photo, pixels_of, record_of


def settled(page):
    """Returns the live picture, once it is that of the form."""
    expect(page.locator("#live")).to_have_attribute("aria-busy", "false")
    return Image.open(io.BytesIO(pixels_of(page.locator("#live-picture")))).convert("RGB")


def keep(page, gallery, count):
    shown = settled(page)
    button(page, "Keep").dblclick()
    file = finished(page, gallery, count)
    assert np.array_equal(Image.open(file), shown)
    return file


def test_it_follows_the_prompt_the_sliders_and_the_brush_and_keeps_what_it_shows(visit, server, gallery, tmp_path):
    page, photo = visit(server), tiny.photo(64, 64)
    page.get_by_role("switch", name="Live").check()
    fill(page, n=3)
    field(page, "prompt").press_sequentially("a red circle")
    settled(page)
    assert not list(gallery.rglob("*.png"))
    first = keep(page, gallery, 1)
    drag(page, page.get_by_label("Slider for the steps"), (0.5, 0.5), (0, 0.5))
    second = record_of(keep(page, gallery, 2))
    assert (second["prompt"], second["steps"], second["seed"]) == ("a red circle", 1, record_of(first)["seed"])

    open_photo(page, tmp_path / "photo.png", photo)
    fill(page, mask_blur=0)
    drag(page, page.locator("#mask"), (0.2, 0.2), (0.8, 0.2), release=False)
    until(lambda: not (np.asarray(settled(page)) != np.asarray(photo))[32:].any())
    page.mouse.up()
    button(page, "New seed").click()
    edit = keep(page, gallery, 3)
    assert (changed(edit, photo)[12, 16:48].all(), record_of(edit)["seed"] == second["seed"]) == (True, False)

    fill(page, steps="x")
    expect(page.locator("#live-text")).to_contain_text("Steps 'x' is not a whole number")
    page.get_by_role("switch", name="Live").uncheck()
    page.locator(".open").first.click()
    button(page.locator("#viewer"), "Reuse").click()
    button(page, "Draw").click()
    assert finished(page, gallery, 4).read_bytes() == edit.read_bytes()


def test_a_change_cancels_stale_work_and_the_queue_has_its_turn(visit, server, gallery, steps):
    page = visit(server)
    fill(page, prompt="a red circle", steps=4)
    page.get_by_role("switch", name="Live").check()
    until(lambda: steps.started == 1)
    page.keyboard.press("Control+Enter")
    expect(page.locator("#queue article")).to_have_count(1)
    fill(page, prompt="a blue square")
    until(lambda: server.state.metrics.requests.labels(499)._value.get() == 1)
    steps.release(1 + 4)
    expect(captions(page)).to_have_text(["a red circle"])
    expect(button(page, "Keep")).to_be_disabled()
    steps.release()
    assert record_of(keep(page, gallery, 2))["prompt"] == "a blue square"
    assert steps.started == 1 + 4 + 4


def test_loras_a_control_image_and_no_prompt_on_any_disk(visit, deep, gallery, tmp_path):
    trigger = {"modelspec.trigger_phrase": "<i>old"}
    save_file(spelled(tiny.make_lora(deep[0])), tmp_path / "<b>film.safetensors", trigger)
    tiny.photo(48, 16).save(tmp_path / "edges.png")

    def small():
        control_net = tiny.control_net("1", tmp_path / "net")[1]
        pipe = placed(ZImagePipeline.from_pretrained(deep[1], controlnet=control_net), "cpu")
        object.__setattr__(pipe.engine._model.checkpoint, "default_size", 32)
        return pipe

    with in_process(small, lora_dir=tmp_path, gallery=gallery, metadata=False) as server:
        page = visit(server)
        fill(page, prompt="a secret cat", steps=1)
        page.get_by_label("<b>film", exact=True).check()
        page.get_by_text("<i>old").click()
        drop(page, tmp_path / "edges.png", onto="#control-drop")
        expect(page.get_by_alt_text("The control image")).to_be_visible()
        page.get_by_role("switch", name="Live").check()
        at_full_strength = settled(page)
        drag(page, page.get_by_label("Slider for <b>film"), (0.67, 0.5), (1, 0.5))
        assert not np.array_equal(Image.open(keep(page, gallery, 1)), at_full_strength)

        page.get_by_label("Strength of <b>film").fill("0,5")
        button(page, "Draw").click()
        assert Image.open(finished(page, gallery, 2)).size == (48, 16)
        expect(captions(page).first).to_have_text("a secret cat, <i>old")
        expect(page.locator("figure .settings").first).to_contain_text("<b>film 0.5")
        assert "secret" not in json.dumps(page.context.storage_state(indexed_db=True))
    assert not any(b"secret" in path.read_bytes() for path in gallery.rglob("*") if path.is_file())
    assert not list((gallery / ".sources").iterdir())
