"""The queue, as tabs show it."""

import threading

import torch
from playwright.sync_api import expect
from serving import in_process, shared_demo, until

from zimage.engine.denoiser import Denoiser
from zimage.serve.page_queue import PREVIEWS

from .acts import PHONE, button, captions, field, fill, finished, record_of, send


def test_every_tab_shows_one_queue_which_outlasts_them(visit, server, gallery, steps, monkeypatch):
    monkeypatch.setitem(PREVIEWS, "preview_gap", 0)
    page, phone = visit(server), visit(server, **PHONE)
    fill(page, prompt="one", n=2, seed=1, steps=4)
    button(page, "Draw").dblclick()
    for prompt in ("two", "three"):
        send(page, prompt, n="")
    rows, phone_rows = page.locator("#queue article"), phone.locator("#queue article")
    expect(phone_rows.locator(".prompt")).to_have_text(["one", "two", "three"])
    page.keyboard.press("Escape")

    expect(rows).to_have_count(3)
    places = [stop.bounding_box() for stop in rows.locator(".stop").all()]
    steps.release(2)
    expect(rows.first).to_contain_text("1 of 2: step 2 of 4")
    expect(rows.first.locator("img")).to_be_visible()
    assert [stop.bounding_box() for stop in rows.locator(".stop").all()] == places

    button(phone, "Draw").tap()
    expect(phone.get_by_role("alert")).to_contain_text("There is no prompt")
    error = phone.locator("#error").bounding_box()
    assert error["y"] + error["height"] <= phone.locator("#queue").bounding_box()["y"]
    expect(phone_rows.first).to_be_in_viewport(ratio=1)

    rows.nth(1).get_by_text("Stop").dblclick(delay=200)
    page.reload()
    expect(rows.locator(".prompt")).to_have_text(["one", "three"])
    page.close()
    steps.release()
    expect(captions(phone)).to_have_text(["three", "one", "one"])
    expect(phone.locator("#queue")).to_be_hidden()
    assert [record_of(file)["seed"] for file in sorted(gallery.glob("*.png"))] == [1, 2, 1]

    expect(button(phone, "View the finished picture")).to_be_in_viewport(ratio=1)
    button(phone, "View the finished picture").tap()
    expect(button(phone.locator("#viewer"), "Download")).to_be_in_viewport(ratio=1)
    assert phone.evaluate("document.documentElement.scrollWidth") == 390


def test_a_prompt_is_checked_when_it_is_sent_and_a_full_queue_refuses_it(visit, server, steps):
    server.state.capacity = 3
    page = visit(server)
    alert, rows = page.get_by_role("alert"), page.locator("#queue article")
    page.get_by_text("More").click()
    send(page, "a cat", steps=1)
    send(page, "a cat", negative_prompt="a dog")
    expect(page.get_by_role("note")).to_have_text(
        "Negative prompt has no effect without CFG scale above 1. On Turbo, use nag."
    )
    for name, value, message in [
        ("n", "0", "Count 0 is not from 1 to 10"),
        ("cfg_scale", "x", "CFG scale 'x' is not a number"),
        ("hires", "9", "Hires 9.0 is not a number from 1 to 8"),
    ]:
        send(page, "a bad value", **{name: value})
        expect(alert).to_contain_text(message)
        field(page, name).fill("")
    page.get_by_label("Cache").check()
    send(page, "only the model can tell")
    expect(alert).to_contain_text("try progressive instead")
    page.get_by_label("Cache").uncheck()
    send(page, "the third")
    send(page, "one too many")
    expect(alert).to_contain_text("The queue is full, with 3 prompts")
    expect(rows.locator(".prompt")).to_have_text(["a cat", "a cat", "the third"])
    expect(field(page, "prompt")).to_have_value("one too many")


def test_a_prompt_that_fails_later_stays_with_its_text(visit, gallery, monkeypatch):
    may_load, fits, for_caption = threading.Event(), threading.Event(), Denoiser.for_caption

    def greedy(denoiser, *inputs):
        is_too_large = denoiser.grid[0] > 1 and not fits.is_set()
        return torch.empty(1 << 60, dtype=torch.uint8) if is_too_large else for_caption(denoiser, *inputs)

    monkeypatch.setattr(Denoiser, "for_caption", greedy)
    with in_process(lambda: may_load.wait(60) and shared_demo(), gallery=gallery) as server:
        page = visit(server, "loading the model…")
        rows = page.locator("#queue article")
        page.get_by_text("More").click()
        send(page, "too large", steps=1, n=2)
        send(page, "small", width=16, height=16, n="", negative_prompt="a dog")
        expect(rows).to_have_count(2)
        may_load.set()
        finished(page, gallery, 1)
        expect(page.get_by_role("note")).to_contain_text("Negative prompt has no effect")
        expect(rows.locator(".state")).to_contain_text(["try a smaller size"])
        button(rows, "Reuse").click()
        for name, value in {"prompt": "too large", "n": "2", "width": ""}.items():
            expect(field(page, name)).to_have_value(value)
        fits.set()
        button(rows, "Retry").click()
        expect(captions(page)).to_have_text(["too large", "too large", "small"])


def test_after_a_restart_what_was_unfinished_waits_for_resume(visit, gallery, steps):
    with in_process(shared_demo, gallery=gallery, stop_seconds=0) as server:
        page = visit(server)
        send(page, "one", n=3, steps=1, variation=0.3, seed=7)
        send(page, "two", n="", variation="")
        steps.release(1)
        finished(page, gallery, 1)
        until(lambda: len(server.queue.prompts) == 2)
    steps.release()
    with in_process(shared_demo, gallery=gallery, port=server.http.base_url.port):
        expect(page.locator("#queue .state")).to_have_text(["2 of 3: paused", "Paused"])
        button(page, "Resume").click()
        expect(captions(page)).to_have_text(["two", "one", "one", "one"])
        expect(page.locator("#queue")).to_be_hidden()
    records = [record_of(file) for file in sorted(gallery.glob("*.png"))]
    assert [(record["seed"], record["variation_seed"]) for record in records[:3]] == [(7, 0), (7, 1), (7, 2)]
