"""The page's queue and Live, through their routes. tests/serve/page has what a browser shows of them."""

import sys

import pytest
import tiny
from serving import TOKEN, command, in_process, page_form, png, shared_demo, until

from zimage.pictures.metadata import read_metadata
from zimage.request.request import Request
from zimage.serve import changes
from zimage.serve.gallery import Gallery
from zimage.serve.page_queue import PREVIEWS
from zimage.serve.queue_files import QueueFiles

QUICK = {"prompt": "a private wish", "size": "16x16", "steps": 1}
WITH_TOKEN = {"X-Gallery-Token": TOKEN}
NAME = f"{1:019}-{0:016x}"


def seeds_in(gallery):
    return [read_metadata(file).record["seed"] for file in sorted(gallery.glob("*.png"))]


def names_in(folder):
    return {path.name for path in folder.iterdir()} - {"zimage.lock"}


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no file modes")
def test_after_a_kill_each_picture_is_drawn_once(tmp_path):
    gallery, log = tmp_path / "gallery", tmp_path / "log"
    with command(log, "--model", "demo", "--gallery", gallery, "--api-key", "key", "--log-level", "WARNING") as server:
        server.http.headers["authorization"] = "Bearer key"
        form = page_form({"image": png(tiny.photo(32, 32))}, prompt="a private wish", n=10, seed=0, steps=50)
        assert server.http.post("/gallery/queue", **form).status_code == 202
        refused = server.http.post("/gallery/queue", **page_form(**QUICK, n=11))
        until(lambda: len(list(gallery.glob("*.png"))) >= 2)
        server.process.kill()
    [line] = [line for line in log.read_text().splitlines() if "id=" in line]
    assert f" WARNING id={refused.headers['x-request-id']} POST /gallery/queue status=400 " in line
    assert [file.stat().st_mode & 0o777 for file in gallery.glob(".queue/1/*.json")] == [0o600]

    with in_process(shared_demo, gallery=gallery, stop_seconds=60) as server:
        assert [prompt.state for prompt in server.queue.prompts.values()] == ["paused"]
        for _ in range(2):
            server.http.post("/gallery/queue/resume", headers=WITH_TOKEN)
    assert seeds_in(gallery) == list(range(10))
    assert all("init_image" in read_metadata(file).record for file in gallery.glob("*.png"))
    assert names_in(gallery / ".queue/1") == set()


def test_a_kill_at_any_point_of_a_save_neither_loses_nor_repeats_a_picture(tmp_path):
    gallery, stored, request = Gallery(tmp_path), QueueFiles(tmp_path / ".queue"), Request(prompt="a", seed=1)

    def drawn():
        return [each.drawn for each in stored.unfinished()]

    stored.add(NAME, request, 2)
    assert list(stored.unfinished()) == [(NAME, request, 2, 0)]
    file = stored.fill(NAME, 0, b"first")
    assert drawn() == [0]
    gallery.delete(gallery.add(file, 1, ()))
    assert drawn() == [1]
    gallery.add(stored.fill(NAME, 1, b"second"), 2, ())
    assert (drawn(), names_in(stored.folder)) == ([], set())


def test_servers_that_share_a_gallery_keep_to_their_own_files(tmp_path, caplog):
    first = QueueFiles(tmp_path)
    first.add(NAME, Request(prompt="a"), 1)
    assert list(QueueFiles(tmp_path).unfinished()) == []
    first.close()
    (first.folder / f"{NAME}.json").write_text("{")
    (first.folder / "notes.json").touch()
    assert list(QueueFiles(tmp_path).unfinished()) == []
    assert names_in(first.folder) == {f"{NAME}.json", f"{NAME}.0.png", "notes.json"}
    assert "is damaged" in caplog.text


def test_the_apis_and_live_do_not_wait_for_the_whole_queue_and_no_metadata_stores_none_of_it(tmp_path, steps):
    with in_process(shared_demo, gallery=tmp_path, metadata=False) as server:
        for _ in range(5):
            server.http.post("/gallery/queue", **page_form(**QUICK))
        assert "zimage_queued_requests 5.0" in server.http.get("/metrics").text
        until(lambda: len(server.state.backend._waiting) == 2)
        assert [prompt.state for prompt in server.queue.prompts.values()] == ["sent"] * 2 + ["waiting"] * 3
        assert names_in(tmp_path / ".queue/1") == set()
        steps.release()
        until(lambda: not server.queue.prompts)
    assert len(list(tmp_path.glob("*.png"))) == 5


@pytest.mark.parametrize(("gap", "previews"), [(0, 3), (3600, 0)])
def test_a_quick_picture_gets_no_previews(tmp_path, monkeypatch, steps, gap, previews):
    monkeypatch.setitem(PREVIEWS, "preview_gap", gap)
    with in_process(shared_demo, gallery=tmp_path) as server:
        server.http.post("/gallery/queue", **page_form(**QUICK | {"steps": 8}))
        [prompt] = server.queue.prompts.values()
        steps.release()
        until(lambda: prompt.drawn)
    assert prompt.previews_made == previews


def test_a_tab_that_has_missed_too_much_lists_the_gallery_again(tmp_path, monkeypatch):
    monkeypatch.setattr(changes, "REMEMBERED_PICTURES", 1)
    tiny.photo(8, 8).save(tmp_path / "a.png")
    with in_process(shared_demo, gallery=tmp_path) as server:
        server.http.headers.update(WITH_TOKEN)
        seen = server.http.get("/gallery/changes").json()["seen"]
        server.http.put("/gallery/pictures/a.png/favourite?favourite=true")
        [change] = server.http.get("/gallery/changes", params=seen).json()["pictures"]
        assert change["entry"]["favourite"]
        server.http.delete("/gallery/pictures/a.png")
        assert server.http.get("/gallery/changes", params=seen).json()["pictures"] is None


def test_live_and_keep_refuse_what_they_cannot_honour(tmp_path):
    with in_process(shared_demo, gallery=tmp_path) as server:
        post = server.http.post
        server.http.headers.update(WITH_TOKEN)
        live = post("/gallery/live", **page_form(**QUICK, seed=3, negative_prompt="a dog"))
        assert "negative prompt has no effect" in live.headers["x-notices"]
        server.state.metadata = False
        for response, message in [
            (post("/gallery/live", **page_form(**QUICK, n=2)), "one picture at a time"),
            (post("/gallery/live", files={"prompt": (None, "a")}), "settings as JSON"),
            (post("/gallery/live/keep", data={"seed": "3"}, files={"picture": b"text"}), "is not a PNG"),
            (post("/gallery/live/keep", data={"seed": "../3"}, files={"picture": live.content}), "whole number"),
            (post("/gallery/live/keep", data={"seed": "3"}, files={"picture": live.content}), "--no-metadata"),
        ]:
            assert (response.status_code, message in response.text) == (400, True), response.text
    assert not list(tmp_path.glob("*.png"))
