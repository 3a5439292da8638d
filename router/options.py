"""A router's settings."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RouterOptions:
    """Each field is set by the flag of the same name."""

    policy: str = "cache_aware"
    split_threshold: int = 128  # So many tokens delay decode's streams by a quarter of a step.
    max_concurrent_requests: int = 4096
    max_retries: int = 2
    health_timeout: float = 10.0
    worker_wait: float = 0.0
    require_same_fingerprint: bool = False
