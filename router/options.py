"""What the flags say about a router."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RouterOptions:
    """Each field has the flag of its name."""

    policy: str = "cache_aware"
    split_threshold: int = 128  # It holds up the streams for a quarter of a full step.
    max_concurrent_requests: int = 4096
    max_retries: int = 2
    health_timeout: float = 10.0
    worker_wait: float = 0.0
