"""AUTOMATIC1111's API through its own client, the schema, and other origins."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny
import webuiapi
from serving import demo, in_process, until

from zimage.request.dialects import FIELDS

APP = "https://app.example"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with in_process(demo, api_key="secret", origins=[APP], gallery=tmp_path_factory.mktemp("gallery")) as server:
        server.http.headers["authorization"] = "Bearer secret"
        yield server


@pytest.fixture
def api(server):
    api = webuiapi.WebUIApi(baseurl=f"{server.url}/sdapi/v1", username="anyone", password="secret")
    api.session.trust_env = False
    return api


def test_stable_diffusions_defaults_give_turbos_own_picture(api):
    result = api.txt2img(prompt="a red circle", negative_prompt="blurry", seed=3, width=32, height=48, batch_size=2)
    assert {name: result.info[name] for name in ("steps", "cfg_scale", "all_seeds", "height")} == {
        "steps": 8,
        "cfg_scale": 1,
        "all_seeds": [3, 4],
        "height": 48,
    }
    assert np.array_equal(result.images[1], tiny.draw(demo(), prompt="a red circle", seed=4, width=32, height=48))
    chosen = api.txt2img(prompt="a red circle", cfg_scale=2, steps=3, width=32, height=32, enable_hr=True, hr_scale=2)
    assert "Steps: 3, Sampler: Euler a, CFG scale: 2," in chosen.info["infotexts"][0]
    assert chosen.image.size == (64, 64)
    with pytest.raises(RuntimeError, match="no restore_faces"):
        api.txt2img(prompt="a face", restore_faces=True)
    with pytest.raises(RuntimeError, match="past the limit"):
        api.txt2img(prompt="a cat", width=4096, height=4096)


def test_img2img_and_the_lists(api, server):
    photo, mask = tiny.photo(200, 100), tiny.box_mask((200, 100), (20, 20, 50, 50))
    result = api.img2img([photo], mask_image=mask, prompt="a red circle", width=32, height=32, denoising_strength=1)
    changed = (np.asarray(result.image) != np.asarray(photo)).any(-1)
    assert (changed[20:50, 20:50].mean() > 0.99, changed[:, 60:].any()) == (True, False)
    assert api.util_get_model_names() == [api.util_get_current_model()] == ["demo"]
    assert "DPM++ 2M" in [sampler["name"] for sampler in api.get_samplers()]
    for path in ("schedulers", "upscalers", "latent-upscale-modes", "sd-vae", "loras"):
        assert isinstance(server.http.get(f"/sdapi/v1/{path}").json(), list)
    assert server.http.get("/sdapi/v1/options", auth=("anyone", "wrong")).status_code == 401
    for body in ([], {"init_images": ["!"]}, {"init_images": [7]}, {"init_images": ["AAAA"], "prompt": "a"}):
        assert server.http.post("/sdapi/v1/img2img", json=body).status_code == 400


def test_progress_and_interrupt(api, steps):
    steps.release(12)
    with ThreadPoolExecutor(1) as pool:
        drawing = pool.submit(api.txt2img, prompt="a red circle", width=16, height=16, n_iter=2)
        until(lambda: api.get_progress()["progress"] == 0.75)
        api.interrupt()
        assert len(drawing.result().images) == 1
    steps.release()
    assert api.get_progress()["progress"] == 0


def test_the_schema_has_every_setting(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    schema = paths["/v1/images/generations"]["post"]["requestBody"]["content"]["application/json"]["schema"]
    assert FIELDS.keys() <= schema["properties"].keys()
    assert (schema["properties"]["steps"]["maximum"], "$ref" in str(paths["/v1/images/edits"])) == (100, False)


def test_a_named_web_app_may_call_the_apis_but_not_the_gallery(server):
    asking = {"origin": APP, "access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    assert server.http.options("/v1/images/generations", headers=asking | {"authorization": ""}).is_success
    assert server.http.get("/v1/models", headers={"origin": APP}).headers["access-control-allow-origin"] == APP
    assert server.http.get("/gallery/pictures", headers={"origin": APP}).status_code == 403
    assert server.http.get("/v1/models", headers={"origin": "https://other.example"}).status_code == 403
    for path in ("pictures/..%2Fsecret.png", "pictures/.trash", "sources/..%2F..%2Fetc"):
        assert server.http.get(f"/gallery/{path}").status_code == 404
