"""The lists of flags in docs/vllm.md, as the table in the source gives them.

Usage: python -m tests.support.vllm_page, which rewrites those lists.
"""

import re
from pathlib import Path

from baton.flags.vllm_rules import Rule
from baton.flags.vllm_table import BENCH_SERVE, SERVE

PAGE = Path(__file__).parents[2] / "docs" / "vllm.md"


def _cell(entries):
    """A flag's values, and a JSON flag's keys, are named together."""
    groups = {}
    for rule in (Rule.of(entry, "", False) for entry in entries.split()):
        flag, _, key = rule.flag.rpartition(".")
        unless = f" other than {' or '.join(f'`{v}`' for v in rule.unless)}" if rule.unless else ""
        if rule.only:
            groups.setdefault(f"`{rule.flag}` as", []).extend(f"`{v}`" for v in rule.only)
        elif flag:
            groups.setdefault(f"`{flag}` with", []).append(f"`{key}`{unless}")
        else:
            groups[f"`{rule.flag}`{unless}"] = []
    named = (f"{head} ({', '.join(rest)})" if rest else head for head, rest in groups.items())
    return re.sub(r" (as|with) \(", r" (\1 ", ", ".join(named))


def _table(groups):
    flag, as_code = re.compile(r"(?<!\S)--?[a-z][a-z-]+"), r"`\g<0>`"
    rows = (f"| {flag.sub(as_code, why)} | {_cell(each)} |" for why, each in groups.items())
    return "\n".join(["| Why | Flags |", "| --- | --- |", *rows])


def _lists(command, table):
    return (
        f"## The flags of `vllm {command}`\n\n"
        f"**Implemented:** {_cell(table.implemented)}.\n\n"
        f"**Accepted without effect:**\n\n{_table(table.without_effect)}\n\n"
        f"**Refused:**\n\n{_table(table.missing)}\n"
    )


def up_to_date():
    """Returns the page with today's lists, which are its last sections."""
    prose = PAGE.read_text().partition("## The flags of `vllm serve`")[0]
    return f"{prose}{_lists('serve', SERVE)}\n{_lists('bench serve', BENCH_SERVE)}"


if __name__ == "__main__":
    PAGE.write_text(up_to_date())
