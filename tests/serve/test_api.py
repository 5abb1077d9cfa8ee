"""The API, through the official client."""

import base64
import contextlib
import gc
import io
import json
import os
import random
import shutil
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import openai
import psutil
import pytest
import tiny
import torch
from PIL import Image
from serving import command, data_of, demo, in_process, picture_of, png, until
from tiny import placed, spelled

from zimage import ZImagePipeline
from zimage.engine.denoiser import Denoiser
from zimage.serve import state, uploads
from zimage.service.previews import JobObserver

GENERATIONS = "/v1/images/generations"
QUICK = {"prompt": "a red circle", "size": "16x16", "steps": 1}


@pytest.fixture(scope="module")
def server():
    with in_process(demo) as server:
        yield server


def test_a_prompt_alone_is_the_command_lines_picture(server, zimage):
    result = server.images.generate(prompt="a blue square on the left", model="dall-e-3", n=2, quality="hd", user="me")
    seeds = [item.seed for item in result.data]
    zimage(
        "generate",
        "--model",
        "demo",
        "--device",
        "cpu",
        "-p",
        "a blue square on the left",
        "--seed",
        seeds[0],
        "--batch-count",
        2,
    )
    assert [data_of(item) for item in result.data] == [Path(f"zimage-{seed}.png").read_bytes() for seed in seeds]


def test_extra_fields_and_formats(server):
    extra = {"seed": 0, "num_inference_steps": 2, "guidance_scale": 1.5, "negative_prompt": "blue", "flow_shift": 2}
    options = {"prompt": "a", "size": "48x32", "extra_body": extra}
    [item] = server.images.generate(**options, output_format="webp").data
    assert (picture_of(item).format, picture_of(item).size) == ("WEBP", (48, 32))
    assert [item.zimage[key] for key in ("seed", "steps", "guidance", "negative_prompt", "shift")] == list(
        extra.values()
    )
    small, large = (
        server.images.generate(**options, output_format="jpeg", output_compression=q).data[0] for q in (0, 100)
    )
    assert len(data_of(small)) < len(data_of(large))
    assert server.http.get(server.images.generate(**options, response_format="url").data[0].url).content == data_of(
        server.images.generate(**options).data[0]
    )
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("demo").id]


def test_streamed_previews_do_not_change_the_picture(server):
    options = {"prompt": "a red circle", "extra_body": {"seed": 3}}
    *partial, last = server.images.generate(**options, stream=True, partial_images=3)
    assert [(event.type, event.partial_image_index) for event in partial] == [
        ("image_generation.partial_image", i) for i in range(3)
    ]
    assert tiny.psnr(picture_of(partial[-1]), picture_of(last), 255) > 18
    assert (last.type, last.usage.output_tokens) == ("image_generation.completed", 64)
    assert data_of(last) == data_of(server.images.generate(**options).data[0])


def test_edits_are_the_command_lines(server, zimage):
    photo, hole = tiny.photo(150, 100), Image.new("RGBA", (150, 100), "white")
    hole.paste((0, 0, 0, 0), (10, 10, 60, 60))
    photo.save("photo.png")
    hole.getchannel("A").point(lambda alpha: 255 - alpha).save("mask.png")
    generate = ["generate", "--model", "demo", "--device", "cpu", "-p", "a red circle", "--seed", 1, "-i", "photo.png"]
    options = {"prompt": "a red circle", "extra_body": {"seed": 1}}
    zimage(*generate, "-o", "a.png")
    assert np.array_equal(picture_of(server.images.edit(image=[png(photo)], **options).data[0]), Image.open("a.png"))
    zimage(*generate, "--mask", "mask.png", "-o", "b.png")
    *_, last = server.images.edit(image=png(photo), mask=png(hole), stream=True, partial_images=1, **options)
    assert last.type == "image_edit.completed"
    assert np.array_equal(picture_of(last), Image.open("b.png"))


@pytest.mark.parametrize(
    ("changes", "param", "message"),
    [
        ({"prompt": " "}, "prompt", "no prompt"),
        ({"prompt": ["a"]}, "prompt", "string"),
        ({"prompt": "x" * 40_000}, "prompt", "32,000"),
        ({"prompt": "x " * 2000}, "prompt", "positions end"),
        ({"prompt": "\udc80"}, "prompt", "UTF-8"),
        ({"size": "8x8"}, "size", "try 16"),
        ({"size": "4096x4096"}, "size", "limits"),
        ({"size": "large"}, "size", "WIDTHxHEIGHT"),
        ({"n": 11}, "n", "from 1 to 10"),
        ({"n": True}, "n", "whole number"),
        ({"steps": 101}, "steps", "to 100"),
        ({"guidance_scale": "nan"}, "guidance_scale", "not a number"),
        ({"hires_strength": 0.5}, "hires_strength", "only with hires"),
        ({"background": "transparent"}, "background", "opaque"),
        ({"image_url": "file:///etc/passwd"}, "image_url", "not a parameter"),
        ({"loras": ["../../etc/passwd"]}, "loras", "no LoRA"),
        ({"loras": {"name": "a"}}, "loras", "must be a list"),
        ({"stream": True, "steps": 0}, "steps", "from 1"),
        ({"cfg_scale": 0}, "cfg_scale", "1 is off"),
        ({"num_inference_steps": 2}, "num_inference_steps", "contradicts"),
        ({"strength": 0.5}, "strength", "used only with"),
        ({"size": "2048x2048", "hires": 2}, None, "past the limit"),
        ({"stream": "perhaps"}, "stream", "boolean"),
    ],
)
def test_bad_fields(server, changes, param, message):
    until(lambda: server.http.get("/health").is_success)
    response = server.http.post(GENERATIONS, content=json.dumps(QUICK | changes))
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert message in error["message"]


def test_bad_bodies_and_uploads(server):
    post, edits, photo = server.http.post, "/v1/images/edits", png(tiny.photo(32, 32))
    for response, status, message in [
        (post(GENERATIONS, content=b"{"), 400, "not JSON"),
        (post(GENERATIONS, content=b"[" * 100_000), 400, "not JSON"),
        (post(GENERATIONS, json=[]), 400, "not an object"),
        (post(GENERATIONS, content=iter([b" " * (1 << 19)] * 3)), 413, "1 MiB"),
        (post(edits, files={"image": bytes(uploads.MAX_FORM_BYTES)}), 413, "32 MiB"),
        (post(edits, json=QUICK), 400, "multipart"),
        (post(edits, content=b"x", headers={"content-type": "multipart/form-data; boundary=b"}), 400, "form"),
        (post(edits, data=QUICK | {"image": "/etc/passwd"}, files={"mask": photo}), 400, "uploaded file"),
        (post(edits, data=QUICK, files={"image": b"GIF89a"}), 400, "not a PNG"),
        (post(edits, data=QUICK, files={"image": png(Image.new("1", (8000, 8000)))}), 400, "50 megapixels"),
        (post(edits, data=QUICK, files={"image": photo, "mask": png(Image.new("L", (32, 32)))}), 400, "no hole"),
        (server.http.get("/v1/pictures/absent.png"), 404, "no such picture"),
        (server.http.get("/page/..%2fapp.py"), 404, "Not Found"),
        (server.http.get(GENERATIONS), 405, "Not Allowed"),
    ]:
        assert response.status_code == status
        assert message in response.json()["error"]["message"]


def test_foreign_hosts_and_origins_are_refused(server):
    for headers in (
        {"host": "example.test"},
        {"host": "localhost.example.test"},
        {"origin": "http://example.test"},
        {"origin": "null"},
    ):
        assert server.http.post(GENERATIONS, json=QUICK, headers=headers).status_code == 403
    assert server.http.post(
        GENERATIONS, json=QUICK, headers={"host": "[::1]:80", "origin": "http://[::1]:80"}
    ).is_success


def test_a_key_opens_it_to_other_names_and_is_needed_for_other_addresses(zimage):
    with in_process(demo, api_key="secret") as server:
        for path in ("/v1/models", "/v1/loras", "/metrics"):
            assert server.http.get(path, headers={"authorization": "Bearer wrong"}).status_code == 401
        assert server.http.post(GENERATIONS, json=QUICK).status_code == 401
        assert server.images.generate(prompt="a", size="16x16", extra_headers={"host": "host.docker.internal"}).data
        assert server.http.get("/").is_success
    assert "needs --api-key" in zimage("serve", "--host", "0.0.0.0", "--model", "demo").err


def test_requests_wait_for_the_model_until_the_queue_is_full():
    may_load = threading.Event()
    with in_process(lambda: may_load.wait() and demo(), capacity=3) as server, ThreadPoolExecutor(3) as pool:
        waiting = [pool.submit(server.http.post, GENERATIONS, json=QUICK) for _ in range(3)]
        until(lambda: server.state.queued == 3)
        loading, full, metrics = (
            server.http.get("/health"),
            server.http.post(GENERATIONS, json=QUICK),
            server.http.get("/metrics").text,
        )
        may_load.set()
        assert (loading.status_code, loading.json()["status"]) == (503, "loading")
        assert (full.status_code, full.headers["retry-after"], full.json()["error"]["type"]) == (
            429,
            "1",
            "rate_limit_error",
        )
        assert {"zimage_queued_requests 3.0", "zimage_ready 0.0", 'zimage_requests_total{status="429"} 1.0'} <= set(
            metrics.splitlines()
        )
        assert [each.result().status_code for each in waiting] == [200] * 3
        assert server.http.get("/health").json()["status"] == "ready"
        assert "zimage_pictures_total 3.0" in server.http.get("/metrics").text


def test_a_client_that_leaves_cancels_its_work(server, monkeypatch):
    steps, may_go_on, step = [], threading.Event(), JobObserver.step
    monkeypatch.setattr(JobObserver, "step", lambda *args: (steps.append(1), may_go_on.wait()) and step(*args))
    body = json.dumps(QUICK | {"steps": 100, "n": 10})
    connections = [socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) for _ in range(3)]
    for connection in connections:
        connection.sendall(
            f"POST {GENERATIONS} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
    until(lambda: steps and server.state.queued == 3)
    for connection in connections:
        connection.close()
    until(lambda: server.http.get("/health") and server.state.queued == 0 and server.http.get("/health"))
    may_go_on.set()
    assert server.http.post(GENERATIONS, json=QUICK).is_success
    assert len(steps) == 1 + 1


def test_running_out_of_memory_fails_that_request_alone(server, monkeypatch):
    for_caption = Denoiser.for_caption

    def greedy(denoiser, *inputs):
        return torch.empty(1 << 60, dtype=torch.uint8) if denoiser.grid[0] > 1 else for_caption(denoiser, *inputs)

    monkeypatch.setattr(Denoiser, "for_caption", greedy)
    with ThreadPoolExecutor(3) as pool:
        sizes = ["16x16", "64x64", "16x16"]
        responses = list(pool.map(lambda size: server.http.post(GENERATIONS, json=QUICK | {"size": size}), sizes))
    assert [response.status_code for response in responses] == [200, 507, 200]
    assert responses[1].json()["error"]["code"] == "out_of_memory"


def test_a_picture_is_the_same_whatever_else_is_served(folder, reference, tmp_path):
    for seed in (1, 2):
        tiny.save(tmp_path / f"l{seed}.safetensors", spelled(tiny.make_lora(reference, seed)))
    (tmp_path / "bad.safetensors").write_text("<html>not a LoRA")
    choices = [[], ["l1"], [{"name": "l1", "strength": 0.5}, "l2"]]
    with in_process(lambda: placed(ZImagePipeline.from_pretrained(folder), "cpu"), lora_dir=tmp_path) as server:

        def draw(loras):
            return data_of(
                server.images.generate(
                    prompt="a", size="32x32", extra_body={"seed": 1, "steps": 2, "loras": loras}
                ).data[0]
            )

        alone = list(map(draw, choices))
        with ThreadPoolExecutor(6) as pool:
            assert list(pool.map(draw, choices * 3)) == alone * 3
        assert len({Image.open(io.BytesIO(data)).tobytes() for data in alone}) == 3
        assert [lora["id"] for lora in server.http.get("/v1/loras").json()["data"]] == ["bad", "l1", "l2"]
        with pytest.raises(openai.BadRequestError, match=r"bad\.safetensors is a web page") as failure:
            draw(["bad"])
        assert str(tmp_path) not in str(failure.value)


def test_memory_is_flat_over_1000_mixed_requests(server, monkeypatch):
    monkeypatch.setattr(state, "KEPT_BYTES", 1 << 16)
    rng, photo, readings = random.Random(0), png(tiny.photo(48, 32)), []
    for count in range(1, 1001):
        fields = QUICK | {"prompt": f"a red circle {count}", "size": rng.choice(["16x16", "32x16", "48x32", "15x15"])}
        fields |= rng.choice([{}, {"response_format": "url"}, {"stream": True, "partial_images": 1}])
        edit = {"url": "/v1/images/edits", "data": fields, "files": {"image": photo}}
        response = server.http.post(**edit if count % 5 == 0 else {"url": GENERATIONS, "json": fields})
        assert response.status_code == (400 if fields["size"] == "15x15" else 200)
        if count in (300, 1000):
            gc.collect()
            readings.append((len(gc.get_objects()), psutil.Process().memory_info().rss))
    assert readings[1][0] < readings[0][0] + 300
    assert readings[1][1] < readings[0][1] + (20 << 20)


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
def test_sigterm_finishes_what_was_accepted_and_no_prompt_is_logged(tmp_path):
    with command(tmp_path / "log", "--model", "demo") as server, ThreadPoolExecutor(4) as pool:
        waiting = [
            pool.submit(server.http.post, GENERATIONS, json={"prompt": "a private wish", "n": 2}) for _ in range(4)
        ]
        until(lambda: "zimage_queued_requests 4.0" in server.http.get("/metrics").text)
        server.process.send_signal(signal.SIGTERM)
        assert [len(each.result().json()["data"]) for each in waiting] == [2] * 4
        assert server.process.wait(60) == 0
        with pytest.raises(httpx.TransportError):
            server.http.get("/health")
    assert "private" not in (tmp_path / "log").read_text()


def test_a_model_that_cannot_load_ends_the_server(tmp_path):
    with command(tmp_path / "log", "--model", tmp_path) as server:
        assert server.process.wait(60) == 3
    assert "error: " in (log := (tmp_path / "log").read_text())
    assert "Traceback" not in log


def test_loras_in_subfolders_tags_and_forms_and_a_model_whose_files_change(folder, reference, tmp_path):
    model, loras = shutil.copytree(folder, tmp_path / "model"), tmp_path / "loras"
    (loras / "styles").mkdir(parents=True)
    tiny.save(loras / "styles/ink.safetensors", tiny.spelled(tiny.make_lora(reference)))
    (loras / "gone.safetensors").symlink_to("nowhere")
    (loras / os.fsdecode(b"\xff.safetensors")).touch()
    ink = [{"name": "styles/ink", "strength": 0.5}]
    with in_process(lambda: ZImagePipeline.from_pretrained(model).to("cpu"), lora_dir=loras) as server:

        def draw(prompt="a cat", **more):
            return server.http.post(GENERATIONS, json=QUICK | {"prompt": prompt, "seed": 1} | more)

        assert server.http.get("/v1/loras").json()["data"] == [{"id": "styles/ink"}]
        plain = draw().json()["data"][0]["b64_json"]
        for path in model.glob("transformer/*.safetensors"):
            os.utime(path)
        assert (
            draw(loras=ink).json()["data"][0]["b64_json"]
            == draw("a cat <lora:styles/ink:0.5>").json()["data"][0]["b64_json"]
            != plain
        )
        photos = [("a.png", png(tiny.photo(size, size))) for size in (48, 32)]
        edit = server.images.edit(image=photos, prompt="a cat", extra_body={"loras": ink, "steps": 2})
        picture = Image.open(io.BytesIO(data_of(edit.data[0])))
        assert (picture.size, "<lora:ink:0.5>" in picture.info["parameters"]) == ((32, 32), True)

        (model / "transformer").rename(model / "away")
        assert (draw().status_code, server.http.get("/health").status_code) == (503, 503)
        (model / "away").rename(model / "transformer")
        assert (draw().json()["data"][0]["b64_json"], server.http.get("/health").status_code) == (plain, 200)


def test_stalled_bodies_take_no_place_and_output_is_limited():
    with in_process(demo, capacity=1) as server, contextlib.ExitStack() as stalled:
        for _ in range(3):
            connection = stalled.enter_context(socket.create_connection(("127.0.0.1", server.http.base_url.port)))
            connection.sendall(
                f"POST {GENERATIONS} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{{".encode()
            )
        until(lambda: len(server.state.arriving) == 3)
        assert server.http.post(GENERATIONS, json=QUICK).is_success
        white = png(Image.new("1", (4000, 3000), 1))
        refused = server.http.post("/v1/images/edits", data=QUICK | {"n": 10}, files={"image": white, "mask": white})
        assert "pixels in all" in refused.json()["error"]["message"]


def test_a_stray_clear_pixel_is_no_mask(server):
    (photo := tiny.photo(64, 64).convert("RGBA")).putpixel((0, 0), (0, 0, 0, 0))
    reply = server.http.post("/v1/images/edits", data=QUICK, files={"image": png(photo)}).json()
    assert "mask" not in json.loads(
        Image.open(io.BytesIO(base64.b64decode(reply["data"][0]["b64_json"]))).info["zimage"]
    )
