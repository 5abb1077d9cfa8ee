"""The photo, its mask, and the files that are dropped on the page."""

import io

import numpy as np
import tiny
from PIL import ExifTags, Image, PngImagePlugin
from playwright.sync_api import expect
from serving import png

from .acts import (
    PHONE,
    act,
    button,
    changed,
    drag,
    drop,
    field,
    fill,
    finished,
    open_photo,
    pixels_of,
    point,
    record_of,
    send,
)


def test_undo_and_redo_outlast_a_reload_and_leave_the_prompt_alone(visit, server, gallery, tmp_path):
    page, photo = visit(server), tiny.photo(64, 64)
    mask = page.locator("#mask")
    open_photo(page, tmp_path / "photo.png", photo)
    fill(page, mask_blur=0, steps=1)
    field(page, "prompt").press_sequentially("a red circle")
    for down in (0.1, 0.5, 0.9):
        drag(page, mask, (0.2, down), (0.8, down))
    page.keyboard.press("Control+z")
    page.keyboard.press("Control+Enter")
    first = finished(page, gallery, 1)
    assert record_of(first)["prompt"] == "a red circle"
    assert list(changed(first, photo)[[6, 32, 58], 32]) == [True, True, False]

    page.reload()
    button(page, "Undo").click()
    button(page, "Draw").click()
    assert list(changed(finished(page, gallery, 2), photo)[[6, 32, 58], 32]) == [True, False, False]
    button(page, "Redo").click()
    mask.press("Control+Shift+Z")
    page.get_by_label("Eraser").check()
    drag(page, mask, (0.4, 0.1), (0.6, 0.1))
    button(page, "Draw").click()
    assert list(changed(finished(page, gallery, 3), photo)[[6, 32, 58], 32]) == [False, True, True]

    fill(page, strength=0.2, outpaint="64, 0, 0, 0")
    button(page, "Draw").click()
    assert Image.open(finished(page, gallery, 4)).size == (128, 64)
    open_photo(page, tmp_path / "next.png", tiny.photo(48, 32))
    expect(page.get_by_label("Eraser")).not_to_be_checked()
    page.get_by_label("Only masked").check()
    button(page, "Draw").click()
    expect(page.get_by_role("alert")).to_contain_text("Only masked is used only with a mask")
    page.get_by_label("Only masked").uncheck()
    button(page, "Draw").click()
    record = record_of(finished(page, gallery, 5))
    assert (record["strength"], record["width"], record.keys() & {"outpaint", "mask"}) == (0.6, 48, set())


def test_reuse_and_a_dropped_pictures_settings(visit, server, gallery, tmp_path):
    page, photo = visit(server), tiny.photo(64, 48)
    send(page, "a red circle", steps=1)
    plain = finished(page, gallery, 1)
    open_photo(page, tmp_path / "photo.png", photo)
    page.locator("#mask").click()
    send(page, "a blue square")
    edited = finished(page, gallery, 2)

    (chunks := PngImagePlugin.PngInfo()).add_text("parameters", "a cat\nSteps: 3, Sampler: Euler a, Seed: 12")
    Image.new("RGB", (8, 8)).save(tmp_path / "theirs.png", pnginfo=chunks)
    drop(page, tmp_path / "theirs.png")
    button(page, "Use its settings").click()
    button(page, "Draw").click()
    record = record_of(finished(page, gallery, 3))
    assert (record["sampler"], record["mask"]) == ("euler_ancestral", record_of(edited)["mask"])

    act(page, "Reuse", 2)
    button(page, "Draw").click()
    assert finished(page, gallery, 4).read_bytes() == plain.read_bytes()
    button(page, "Bring them back").click()
    expect(field(page, "prompt")).to_have_value("a cat")
    button(page, "Clear mask").click()
    act(page, "Reuse", 2)
    button(page, "Draw").click()
    assert finished(page, gallery, 5).read_bytes() == edited.read_bytes()

    button(page, "Remove photo").click()
    send(page, "something else")
    finished(page, gallery, 6)
    for source in (gallery / ".sources").iterdir():
        source.unlink()
    drop(page, edited)
    button(page, "Use its settings").click()
    expect(field(page, "prompt")).to_have_value("a blue square")
    expect(page.get_by_role("note")).to_contain_text("does not have the photo")


def test_files_are_read_at_once_and_shown_as_the_model_sees_them(visit, server, gallery, tmp_path):
    tiny.photo(640, 32).save(gallery / "1-wide.png")
    page, photo = visit(server), tiny.photo(96, 64)
    photo.save(tmp_path / "moving.gif")
    photo.save(cut := tmp_path / "cut.jpg")
    cut.write_bytes(cut.read_bytes()[:-300])
    for name, message in [("moving.gif", "The file moving.gif is not a PNG"), ("cut.jpg", "read the file cut.jpg")]:
        drop(page, tmp_path / name)
        expect(page.get_by_role("alert")).to_contain_text(message)
    expect(page.locator("#editor")).to_be_hidden()

    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    open_photo(page, tmp_path / "turned.webp", photo, exif=exif, lossless=True)
    (tmp_path / "turned.webp").rename(tmp_path / "moved.webp")
    upright = photo.transpose(Image.Transpose.ROTATE_270)
    assert Image.open(io.BytesIO(pixels_of(page.locator("#photo")))).size == upright.size
    drag(page, page.locator("#mask"), (0.7, 0.1), (0.9, 0.1))
    send(page, "a red circle", steps=1, mask_blur=0)
    rows, columns = np.nonzero(changed(finished(page, gallery, 2), upright))
    assert (rows.max() < 20, columns.min() > 36) == (True, True)

    page.locator("figure").last.drag_to(page.locator("#mask"))
    expect(page.locator("#photo")).to_have_js_property("naturalWidth", 640)


def test_a_masks_file_with_its_marks_and_its_blur(visit, server, gallery, tmp_path):
    page, photo, subject = visit(server), tiny.photo(64, 48), tiny.box_mask((64, 48), (16, 16, 40, 32))

    def choose(picture):
        picture.putalpha(subject)
        file = {"name": "mask.png", "mimeType": "image/png", "buffer": png(picture)}
        page.get_by_label("Choose a mask's file").set_input_files(file)

    open_photo(page, tmp_path / "photo.png", photo)
    choose(photo.copy())
    expect(page.get_by_label("Mask blur")).to_have_value("0")
    send(page, "a red circle")
    assert np.array_equal(changed(finished(page, gallery, 1), photo), np.asarray(subject) == 0)

    choose(Image.new("RGB", photo.size, "red"))
    expect(page.get_by_role("alert")).to_contain_text("mask marks opaque or mask marks clear")
    page.get_by_label("Mask marks").select_option("opaque")
    send(page, "a red circle")
    assert np.array_equal(changed(finished(page, gallery, 2), photo), np.asarray(subject) > 0)


def test_the_editor_on_a_phone(visit, server, gallery, tmp_path):
    page, photo = visit(server, **PHONE), tiny.photo(64, 256)
    mask, touch = page.locator("#mask"), page.context.new_cdp_session(page)

    def fingers(kind, *places):
        points = [{"x": x, "y": y, "id": index} for index, (x, y) in enumerate(places)]
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})

    (holed := photo.convert("RGBA")).paste((0, 0, 0, 0), (0, 0, 20, 20))
    holed.save(tmp_path / "tall.png")
    page.get_by_label("choose a photo").set_input_files(tmp_path / "tall.png")
    expect(mask).to_be_in_viewport(ratio=0.99)
    assert mask.bounding_box()["height"] < PHONE["viewport"]["height"] / 2
    on, beside = point(mask, 0.5, 0.5), point(mask, -1, 0.5)
    fingers("touchStart", on)
    fingers("touchStart", on, beside)
    fingers("touchEnd")
    send(page, "a red circle", steps=1)
    assert "mask" not in record_of(finished(page, gallery, 1))

    mask.tap()
    page.get_by_label("Only masked").check()
    button(page, "Draw").tap()
    different = changed(finished(page, gallery, 2), photo)
    assert (different[126:130, 30:34].all(), different[32:96].any()) == (True, False)
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_a_pasted_picture_is_taken_unless_it_comes_with_text(visit, server):
    page = visit(server, permissions=["clipboard-write"])
    copy = """([bytes, text]) => navigator.clipboard.write([new ClipboardItem({
        "image/png": new Blob([new Uint8Array(bytes)], { type: "image/png" }), ...(text && { "text/plain": text }),
    })])"""
    for side, text in ((32, ""), (16, "copied words")):
        page.evaluate(copy, [list(png(tiny.photo(side, side))), text])
        field(page, "prompt").press("Control+v")
        expect(field(page, "prompt")).to_have_value(text)
    send(page, "a red circle", steps=1)
    expect(page.locator("figure .settings")).to_contain_text("32×32")
