"""The routes by which the page browses the gallery, and follows every change."""

import asyncio
from collections.abc import Iterable
from typing import Any

from fastapi import APIRouter
from starlette.responses import FileResponse, Response

from zimage.pictures.reading import open_image
from zimage.request.dialects import Dialect
from zimage.serve import page_settings
from zimage.serve.changes import PictureChange
from zimage.serve.gallery import PAGE_SIZE
from zimage.serve.page_queue import PageQueue
from zimage.serve.replies import PRIVATE, private_picture
from zimage.serve.thumbnails import small_copy

COMPARED_SIDE = 2048


def add_routes(routes: APIRouter, queue: PageQueue) -> None:
    state, gallery, changes = queue.state, queue.gallery, queue.changes

    def entries(names: Iterable[str]) -> dict[str, dict[str, Any]]:
        lora_name, found = state.loras.namer(), {}
        for name in filter(gallery.has, names):
            size, record = gallery.details(name)
            found[name] = {
                "name": name,
                "version": gallery.version(name),
                "size": size,
                "favourite": gallery.is_favourite(name),
                "has_metadata": state.metadata,
                "settings": page_settings.of_record(record, lora_name) if record else None,
            }
        return found

    def described(changed: list[PictureChange], search: str, favourites: bool) -> list[dict[str, Any]]:
        """A picture that is gone has no entry."""
        found = entries({each.name for each in changed})
        return [
            {
                "name": each.name,
                "entry": found.get(each.name),
                "matches": each.name in found and gallery.matches(each.name, search, favourites),
                "is_from_queue": each.is_from_queue,
                "notices": list(map(Dialect.PAGE.respell, each.notices)),
            }
            for each in changed
        ]

    @routes.get("/changes")
    async def follow(run: str = "", count: int = 0, search: str = "", favourites: bool = False) -> dict[str, Any]:
        """Answers once there is news for a tab that has seen `count` changes of this `run`."""
        changed = await changes.since(run, count)
        return {
            "seen": {"run": changes.run, "count": changes.count},
            "health": state.health(),
            "queue": [prompt.described() for prompt in queue.prompts.values()],
            "pictures": changed and await asyncio.to_thread(described, changed, search, favourites),
        }

    @routes.get("/pictures")
    def pictures(search: str = "", favourites: bool = False, before: str | None = None) -> dict[str, Any]:
        names = gallery.page(search, favourites, before)
        return {"entries": list(entries(names).values()), "before": names[-1] if len(names) == PAGE_SIZE else None}

    @routes.get("/pictures/{name}")
    def picture(name: str, small: bool = False) -> Response:
        if small:
            return private_picture(gallery.thumbnail(name), "jpeg")
        return FileResponse(gallery.file(name), headers=PRIVATE, media_type="image/png")

    @routes.get("/sources/{sha256}")
    def source(sha256: str, small: bool = False) -> Response:
        """Returns a photo, mask or control image of a picture, or of a prompt in the queue."""
        if small:
            # It is a PNG, since a JPEG's own faults would look like differences from the edit.
            photo = open_image(gallery.source(sha256), "the photo")
            return private_picture(small_copy(photo, COMPARED_SIDE, ".png"), "png")
        queued = (image for prompt in list(queue.prompts.values()) for image in prompt.request.images.values())
        data = next((image.data for image in queued if image.sha256 == sha256), None)
        return Response(data or gallery.source(sha256).read_bytes(), 200, PRIVATE, "application/octet-stream")

    @routes.put("/pictures/{name}/favourite")
    async def set_favourite(name: str, favourite: bool) -> None:
        await asyncio.to_thread(gallery.set_favourite, name, favourite)
        changes.announce(PictureChange(name))

    @routes.delete("/pictures/{name}")
    async def delete(name: str) -> dict[str, str]:
        name_in_trash = await asyncio.to_thread(gallery.delete, name)
        changes.announce(PictureChange(name))
        return {"name": name_in_trash}

    @routes.post("/pictures/{name_in_trash}/restore")
    async def restore(name_in_trash: str) -> None:
        changes.announce(PictureChange(await asyncio.to_thread(gallery.restore, name_in_trash)))
