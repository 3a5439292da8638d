"""Which commit of a repository on the hub is meant, who asks, and where its files are kept."""

from pathlib import Path
from typing import NamedTuple


class HubView(NamedTuple):
    revision: str | None = None  # None is the default branch
    download_dir: str | None = None
    token: str | bool | None = None  # None is the stored one, and False is none

    @property
    def cache(self) -> Path:
        from huggingface_hub import constants

        return Path(self.download_dir or constants.HF_HUB_CACHE)


LATEST = HubView()
