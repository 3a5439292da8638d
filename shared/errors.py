"""The error that a user can fix."""


class SetupError(Exception):
    """Baton cannot start as asked. The message says what, why and what to do, in one line."""
