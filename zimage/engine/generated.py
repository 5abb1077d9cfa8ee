"""What the engine returns for a request."""

from dataclasses import dataclass

from PIL import Image
from torch import Tensor

from zimage.engine.pixels import Picture, to_pil, to_tensor
from zimage.pictures.metadata import Record, info_entries
from zimage.request.resolved import Resolved


@dataclass(frozen=True)
class Generated:
    request: Resolved
    picture: Picture | None = None
    latent: Tensor | None = None
    """It takes the picture's place if the caller asked that it not be decoded."""
    record: Record | None = None
    """There is none for a picture from embeddings, whose prompt is not known, or for one that was stopped early."""
    is_last: bool = True
    """Whether no other picture waits for the device."""

    def to_tensor(self) -> Tensor:
        """Returns the picture as [height, width, 3] from 0 to 1, or else the latent."""
        result = self.latent if self.picture is None else self.picture
        assert result is not None
        return to_tensor(result)

    def to_pil(self) -> Image.Image:
        """Returns the picture. Its `info` holds the record and the photo's colour profile, and nothing else."""
        assert self.picture is not None
        image = to_pil(self.picture)
        photo = self.request.init_image
        profile = photo and photo.image.info.get("icc_profile")
        image.info = {"icc_profile": profile} if profile else {}
        if self.record:
            image.info |= info_entries(self.record)
        return image
