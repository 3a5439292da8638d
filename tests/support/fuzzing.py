"""Settings for Hypothesis. FUZZ_EXAMPLES=100000 makes a long, random run. The default is short and
always the same."""

import os

from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers
from hypothesis.internal.constants_ast import Constants

_IS_RANDOM = "FUZZ_EXAMPLES" in os.environ

if not _IS_RANDOM:
    # Hypothesis also draws the literals of every module that has been imported, so its examples
    # would depend on the tests that ran before. It has no setting for that.
    providers._get_local_constants = Constants


def fuzzing(examples, **more):
    return settings(
        max_examples=int(os.environ.get("FUZZ_EXAMPLES", examples)),
        derandomize=not _IS_RANDOM,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
        **more,
    )
