"""One engine for every role: schedule, run, commit."""
