"""A picture of few pixels can still be too long to work on."""

import base64

import pytest
from PIL import Image, ImageFile
from serving import demo, in_process, png


@pytest.mark.parametrize("size", [(1, 70_000), (12_000_000, 1)])
def test_a_thin_picture_is_refused_before_it_is_decoded(size, monkeypatch):
    thin, photo = png(Image.new("1", size)), png(Image.new("RGB", (16, 16)))
    encoded = base64.b64encode(thin).decode()
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda image: pytest.fail(f"{image.size} was decoded"))
    with in_process(demo) as server:
        answers = [
            server.http.post("/v1/images/edits", data={"prompt": "a"}, files={"image": thin}),
            server.http.post("/v1/images/edits", data={"prompt": "a"}, files={"mask": thin, "image": photo}),
            server.http.post("/sdapi/v1/img2img", json={"prompt": "a", "init_images": [encoded]}),
        ]
    assert [answer.status_code for answer in answers] == [400] * 3
    assert all(f"is {size[0]}x{size[1]}, and a side may be at most 65,535" in answer.text for answer in answers)
