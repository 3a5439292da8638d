"""The values of the sampling fields that a request leaves out."""

import logging
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct

from baton.shared.errors import SetupError
from baton.shared.models.model_folder import read_json
from baton.shared.options import PromptOptions
from baton.shared.protocol import limits
from baton.shared.protocol.body import Body, convert
from baton.shared.protocol.errors import ApiError

log = logging.getLogger(__name__)

FILE = "generation_config.json"


class Defaults(Struct, frozen=True):
    """The keys of generation_config.json that Baton reads. The values here are OpenAI's."""

    temperature: limits.Temperature = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    top_p: limits.TopP = 1.0
    min_p: limits.MinP = 0.0
    repetition_penalty: limits.RepetitionPenalty = 1.0
    max_new_tokens: limits.Count | None = None

    @classmethod
    def read(cls, model: Path, options: PromptOptions) -> "Defaults":
        known = set(cls.__struct_fields__)
        if unknown := options.generation_overrides.keys() - known:
            raise SetupError(
                f"--override-generation-config takes {', '.join(sorted(known))}, "
                f"not {min(unknown)}."
            )
        given = _file(model, options.generation_config) | dict(options.generation_overrides)
        values = {key: value for key, value in given.items() if key in known and value is not None}
        if values:
            log.info("Sampling defaults: %s", values)
        try:
            return convert(values, cls)
        except ApiError as error:
            raise SetupError(
                f"A sampling default is wrong: {error}. Set it with --override-generation-config."
            ) from None


def _file(model: Path, source: str) -> Body:
    if source == "vllm" or (source == "auto" and not (model / FILE).exists()):
        return {}
    return read_json((model if source == "auto" else Path(source).expanduser()) / FILE)
