"""What /v1/models says. One reply serves OpenAI's clients, Anthropic's and Codex."""

import datetime
from collections.abc import Sequence

from baton.shared.dialects.dialect import Json


def model_list(names: Sequence[str], root: str, context: int) -> Json:
    """Returns a card for each of the model's names. Codex cannot read a reply without `models`,
    but an entry there would replace its own instructions, so that list is empty."""
    now = datetime.datetime.now(datetime.UTC).replace(microsecond=0)
    card = {"object": "model", "created": int(now.timestamp()), "owned_by": "baton"}
    card |= {"root": root, "max_model_len": context, "max_input_tokens": context}
    card |= {"type": "model", "created_at": now.isoformat(), "lifecycle": "active"}
    cards = [{"id": name, "display_name": name} | card for name in names]
    page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
    return {"object": "list", "data": cards, **page, "models": []}
