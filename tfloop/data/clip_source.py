"""`ClipSource`: open clips as a source of data for the trainer."""

from collections.abc import Sequence

from tfloop.data.clips.clips import Clips
from tfloop.data.detection import excerpts
from tfloop.data.loaders.clip_loaders import CoveringLoader, TrainingLoader
from tfloop.data.loaders.loader import Loader, Request
from tfloop.data.settings import DataSettings
from tfloop.data.transforms.base import Transform
from tfloop.data.transforms.choice import training_transforms


class ClipSource:
    """Clips that are already open, as a source of data for the trainer.

    Args:
        clips: The clips.
        settings: For training, the settings that choose the augmentations and class balancing.
        pooled: For validation and prediction, whether the windows of a clip are pooled.
        transforms: For training, further transforms, applied after those of the settings.
    """

    def __init__(
        self,
        clips: Clips,
        settings: DataSettings | None = None,
        pooled: bool = True,
        *,
        transforms: Sequence[Transform] = (),
    ) -> None:
        self._clips = clips
        self._settings = settings or DataSettings()
        self._pooled = pooled
        self._further_transforms = tuple(transforms)

    def loader(self, request: Request) -> Loader:
        """Returns a loader of random windows for training, or else of windows that cover clips."""
        clips = excerpts.examples_in(self._clips, labelled=request.use != "predict")
        if request.use != "train":
            return CoveringLoader(clips, request, pooled=self._pooled)
        transforms = training_transforms(self._settings, clips.spec, self._further_transforms)
        return TrainingLoader(clips, request, transforms=transforms, balance=self._settings.balance)
