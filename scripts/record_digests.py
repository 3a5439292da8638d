"""Records the portable kernels' bits for the probe: `python scripts/record_digests.py`.

It adds and removes cases, but changes a digest only after numerics.VERSION has been raised. A case
whose inputs change needs a new name.
"""

import sys

import msgspec

from baton.shared.engine.numerics import VERSION
from baton.shared.ops.native.backend import NativeBackend
from baton.shared.ops.probe.checks import DIGESTS_FILE, EXACT_CASES, Digests, digest, stored_digests


def main() -> None:
    backend, old = NativeBackend("portable"), stored_digests()
    new = {case.name: digest(case.results(backend)) for case in EXACT_CASES}
    changed = [name for name in new if old.cases.get(name, new[name]) != new[name]]
    if changed and old.version == VERSION:
        sys.exit(f"Raise VERSION in shared/engine/numerics.py. These changed: {'; '.join(changed)}")
    text = msgspec.json.format(msgspec.json.encode(Digests(VERSION, new)))
    DIGESTS_FILE.write_bytes(text + b"\n")
    print(f"Recorded {len(new)} digests for version {VERSION}. {len(changed)} of them changed.")


if __name__ == "__main__":
    main()
