import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from serving import TOKEN, in_process, shared_demo

CHROMIUM = os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, ["chromium", "google-chrome"])), None)
expect.set_options(timeout=30_000)


@pytest.fixture(scope="package")
def browser():
    if not CHROMIUM:
        pytest.skip("needs Chromium on the PATH, or in CHROMIUM")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def gallery(tmp_path):
    (folder := tmp_path / "gallery").mkdir()
    return folder


@pytest.fixture
def server(gallery):
    with in_process(shared_demo, gallery=gallery) as server:
        server.http.headers["X-Gallery-Token"] = TOKEN
        server.state.backend.loading.result()
        yield server


@pytest.fixture
def visit(browser):
    """Opens the page. The test fails if a script raises, or if anything is fetched from elsewhere."""
    pages, faults = [], []

    def open_page(server, status="ready", has_clock=False, **options):
        pages.append(page := browser.new_page(**options))
        own = (server.url, "blob:", "data:")
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
        if has_clock:
            page.clock.install()
        page.goto(f"{server.url}/#token={TOKEN}")
        expect(page.get_by_role("status")).to_have_text(status)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert faults == []
