"""Starts, watches and ends the processes of `baton up`."""
