"""The page in a second browser."""

import shutil

import pytest
from PIL import Image
from serving import TOKEN

from . import firefox
from .acts import changed, record_of

FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")


@pytest.mark.skipif(not FIREFOX, reason="needs Firefox on the PATH")
def test_it_draws_and_repaints(server, gallery, tmp_path):
    with firefox.running(FIREFOX, tmp_path / "profile") as browser:
        browser.call("Navigate", url=f"{server.url}/#token={TOKEN}")
        browser.type("[name=prompt]", "a red\ncircle")
        browser.click("#draw")
        browser.click("figure .open")
        browser.click("#viewer [data-action=edit]")
        browser.drag("#editor:not([hidden]) #mask", 100)
        browser.type("[name=prompt]", " in blue")
        browser.click("#draw")
        browser.find("figure + figure")
    drawn, repainted = sorted(gallery.glob("*.png"))
    assert record_of(drawn)["prompt"] == "a red\ncircle"
    different = changed(repainted, Image.open(drawn))
    assert (different[60:68, 64:96].any(), different[:32].any(), different[:, :32].any()) == (True, False, False)
