"""The `baton` command: the only code that knows all the roles."""
