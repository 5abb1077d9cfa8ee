"""With no API key, the gallery needs its token, and the APIs do not."""

import re
import sys

import pytest
from PIL import Image
from platformdirs import user_data_path
from serving import TOKEN, command, demo, in_process, until

from zimage.serve import gallery_token, page_routes


def test_every_route_of_the_gallery_needs_the_token(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    with in_process(demo, gallery=tmp_path) as server:
        routes = page_routes.router(server.queue).routes
        statuses = {
            server.http.request(method, re.sub("{.*}", "a.png", route.path), headers=headers).status_code
            for route in routes
            for method in route.methods
            for headers in ({}, {"X-Gallery-Token": ""}, {"X-Gallery-Token": TOKEN[:-1]})
        }
        assert statuses == {401}
        assert server.http.get("/gallery/pictures/a.png", headers={"X-Gallery-Token": TOKEN}).is_success
        assert all(server.http.get(path).is_success for path in ("/v1/models", "/sdapi/v1/samplers", "/metrics"))


def test_the_printed_link_carries_the_stored_token(tmp_path):
    token = gallery_token.load_or_create(user_data_path("zimage", appauthor=False) / "gallery-token")
    log = tmp_path / "log"
    with command(log, "--model", "demo", "--gallery", tmp_path / "gallery") as server:
        until(lambda: "pictures are kept" in log.read_text())
        assert f"{server.url}/#token={token}\n" in log.read_text()
        assert server.http.get("/gallery/pictures").status_code == 401
        assert server.http.get("/gallery/pictures", headers={"X-Gallery-Token": token}).is_success


def test_the_token_does_not_stand_in_for_an_api_key(tmp_path):
    with in_process(demo, gallery=tmp_path, api_key="secret") as server:
        assert server.http.get("/gallery/pictures", headers={"X-Gallery-Token": TOKEN}).status_code == 401


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no file modes")
def test_the_token_lasts_until_its_file_is_exposed_or_damaged(tmp_path):
    path = tmp_path / "data/gallery-token"
    tokens = {gallery_token.load_or_create(path), gallery_token.load_or_create(path)}
    assert len(tokens) == 1
    for spoil in (lambda: path.chmod(0o644), lambda: path.write_text(""), path.unlink):
        spoil()
        tokens.add(gallery_token.load_or_create(path))
        assert path.stat().st_mode & 0o777 == 0o600
    assert [len(token) for token in tokens] == [48] * 4


def test_a_server_that_cannot_store_a_token_still_gets_one(tmp_path, capsys):
    (tmp_path / "not a folder").touch()
    assert len(gallery_token.load_or_create(tmp_path / "not a folder/gallery-token")) == 48
    assert "will change at each start" in capsys.readouterr().err
