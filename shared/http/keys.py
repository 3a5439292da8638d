"""API keys as people type, paste and save them."""

from baton.shared.errors import SetupError


def clean_key(given: str, source: str) -> str:
    """Returns the key without the white space around it, such as the CR of a file from Windows.
    An error names the key's `source`, and never quotes the key."""
    key = given.removeprefix("\N{BYTE ORDER MARK}").strip()
    if given and not key:
        raise SetupError(f"{source} holds only white space. Give a key, or leave it empty.")
    if not key.isprintable():
        raise SetupError(f"{source} holds a line break or another invisible character.")
    return key
