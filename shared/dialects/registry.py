"""The dialects that the router, the workers and `baton run-batch` serve, by route."""

from baton.shared.dialects import chat, completions, messages, responses

_ALL = completions.DIALECT, chat.DIALECT, messages.DIALECT, responses.DIALECT
DIALECTS = {dialect.route: dialect for dialect in _ALL}
# The routes that only count the prompt tokens of a dialect's request, and what else their replies
# have.
COUNTERS = {
    f"{messages.DIALECT.route}/count_tokens": (messages.DIALECT, {}),
    "/v1/responses/input_tokens": (responses.DIALECT, {"object": "response.input_tokens"}),
}
