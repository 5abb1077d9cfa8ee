"""What a user does on the page, and what comes of it."""

import base64

import numpy as np
from PIL import Image
from playwright.sync_api import expect

from zimage.pictures.metadata import read_metadata

PHONE = {"viewport": {"width": 390, "height": 720}, "has_touch": True, "is_mobile": True}


def button(within, name):
    return within.get_by_role("button", name=name, exact=name != "Draw").first


def field(page, name):
    return page.locator(f"#form [name={name}]")


def fill(page, **values):
    for name, value in values.items():
        field(page, name).fill(str(value))


def send(page, prompt, **values):
    fill(page, **values, prompt=prompt)
    page.keyboard.press("Control+Enter")


def finished(page, gallery, count):
    """Returns the newest picture's file, once the page shows so many."""
    expect(page.locator("figure")).to_have_count(count)
    return max(gallery.glob("2*.png"))


def record_of(file):
    return read_metadata(file).record


def captions(page):
    return page.locator("figure .prompt")


def act(page, name, index=0, **options):
    """Clicks one of the actions that show while the pointer is on a card."""
    card = page.locator("figure").nth(index)
    card.hover()
    button(card, name).click(**options)


def drop(page, file, onto="h1"):
    """Drags a file in from the desktop."""
    page.locator(onto).scroll_into_view_if_needed()
    x, y = point(page.locator(onto), 0.5, 0.5)
    data, session = {"items": [], "files": [str(file)], "dragOperationsMask": 1}, page.context.new_cdp_session(page)
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": kind, "x": x, "y": y, "data": data})


def open_photo(page, file, picture, **options):
    picture.save(file, **options)
    earlier = page.locator("#photo").get_attribute("src")
    drop(page, file)
    expect(page.locator("#photo")).not_to_have_attribute("src", earlier or "")
    expect(page.locator("#mask")).to_be_in_viewport(ratio=0.99)


def point(element, across, down):
    box = element.bounding_box()
    return box["x"] + across * box["width"], box["y"] + down * box["height"]


def drag(page, element, start, end, release=True):
    """Places are fractions of the element's sides."""
    element.scroll_into_view_if_needed()
    page.mouse.move(*point(element, *start))
    page.mouse.down()
    page.mouse.move(*point(element, *end), steps=3)
    if release:
        page.mouse.up()


def changed(file, photo):
    return (np.asarray(Image.open(file)) != np.asarray(photo)).any(-1)


def pixels_of(image):
    """Returns the PNG of the pixels that an <img> shows."""
    script = """async (image) => {
        await image.decode();
        const size = { width: image.naturalWidth, height: image.naturalHeight };
        const canvas = Object.assign(document.createElement("canvas"), size);
        canvas.getContext("2d").drawImage(image, 0, 0);
        return canvas.toDataURL();
    }"""
    return base64.b64decode(image.evaluate(script).partition(",")[2])
