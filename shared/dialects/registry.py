"""The dialects that the router, the workers and `baton run-batch` serve, by route."""

from baton.shared.dialects import chat, completions

DIALECTS = {dialect.route: dialect for dialect in (completions.DIALECT, chat.DIALECT)}
