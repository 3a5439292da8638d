"""What /v1/models says. One reply serves OpenAI's clients, Anthropic's and Codex."""

import datetime
from collections.abc import Sequence

from baton.shared.dialects.dialect import Json


def model_list(names: Sequence[str], root: str, context: int) -> Json:
    """Codex fails to read a reply without `models`. An entry there would replace its own
    instructions, so the list is empty."""
    now = datetime.datetime.now(datetime.UTC).replace(microsecond=0)
    card = {"object": "model", "created": int(now.timestamp()), "owned_by": "baton"}
    card |= {"root": root, "max_model_len": context, "max_input_tokens": context}
    card |= {"type": "model", "created_at": now.isoformat(), "lifecycle": "active"}
    cards = [{"id": name, "display_name": name} | card for name in names]
    page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
    return {"object": "list", "data": cards, **page, "models": []}
