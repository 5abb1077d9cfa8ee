"""The server's log, and its systemd unit."""

import logging
import re
import shutil
import subprocess
import sys

import pytest
from serving import demo, in_process, until
from tiny import ROOT

from zimage.serve.state import PictureStore

GENERATIONS = "/v1/images/generations"
QUICK = {"prompt": "a private wish", "size": "16x16", "steps": 1}


def test_each_request_has_one_line_under_its_id_with_no_prompt_or_key(caplog, monkeypatch):
    caplog.set_level(logging.DEBUG, "zimage")

    def line_of(response):
        start = f"id={response.headers['x-request-id']} "
        [record] = until(lambda: [record for record in caplog.records if record.getMessage().startswith(start)])
        return re.sub(r"\d+\.\d{3}s", "T", f"{record.levelname} {record.getMessage().removeprefix(start)}")

    with in_process(demo, api_key="private-key") as server:
        get, post = server.http.get, server.http.post
        refused = get("/v1/models", headers={"authorization": "Bearer private-guess"})
        server.http.headers["authorization"] = "Bearer private-key"
        responses = [
            post(GENERATIONS, json=QUICK | {"n": 2}),
            post(GENERATIONS, json=QUICK | {"prompt": "<lora:it's\nprivate>"}),
            refused,
            get("/private?prompt=private"),
            get("/health"),
            get("/page/main.js"),
        ]
        monkeypatch.setattr(PictureStore, "get", lambda *_: 1 / 0)
        responses.append(get("/v1/pictures/private.png"))
        assert list(map(line_of, responses)) == [
            f"INFO POST {GENERATIONS} status=200 total=T waiting=T drawing=T pictures=2",
            f"WARNING POST {GENERATIONS} status=400 total=T cause: loras names '...', "
            "but there is no LoRA of that name; /v1/loras lists them",
            "WARNING GET - status=401 total=T cause: the API key is missing or wrong",
            "WARNING GET - status=404 total=T cause: Not Found",
            "DEBUG GET /health status=200 total=T",
            "DEBUG GET /page status=200 total=T",
            "ERROR GET /v1/pictures/{name} status=500 total=T cause: ZeroDivisionError",
        ]
    assert not any("private" in record.getMessage() for record in caplog.records if record.name == "zimage")


def test_an_unknown_level_is_refused(zimage):
    assert "--log-level 'loud' is not known; try one of debug," in zimage("serve", "--log-level", "loud").err


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_accepts_the_documented_unit(tmp_path):
    unit = re.search(r"(?s)```ini\n(.*?)```", (ROOT / "docs/serving.md").read_text("utf-8"))[1]
    # It also checks that the program exists, and here zimage is installed elsewhere.
    (file := tmp_path / "zimage.service").write_text(unit.replace("/opt/zimage/bin/zimage", sys.executable))
    result = subprocess.run(["systemd-analyze", "verify", file], capture_output=True, text=True, check=False)
    assert (result.returncode, "zimage.service" in result.stderr) == (0, False), result.stderr
