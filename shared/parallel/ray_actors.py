"""Runs followers as Ray actors. Ray only places and starts them, and carries none of their data."""

import importlib
import logging
import os
import threading
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from baton.shared.errors import SetupError
from baton.shared.parallel.hosts import HOST_IP_VARIABLE
from baton.shared.parallel.launchers import RankLauncher, Rendezvous

PLACEMENT_SECONDS = 60


class _Connection:
    """The process's one connection to Ray, which all its engines share. It ends with the last of
    them, unless the host program made it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users: set[object] = set()
        self._ours = False

    def acquire(self, user: object) -> None:
        with self._lock:
            if not ray.is_initialized():
                _join_cluster()
                self._ours = True
            self._users.add(user)

    def release(self, user: object) -> None:
        with self._lock:
            self._users.discard(user)
            if self._ours and not self._users:
                self._ours = False
                ray.shutdown()


_CONNECTION = _Connection()


def _join_cluster() -> None:
    try:
        ray.init(os.environ.get("RAY_ADDRESS", "auto"), logging_level=logging.WARNING)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise SetupError(
            f"Cannot join a Ray cluster. Run 'ray start' here, or set RAY_ADDRESS. ({cause})"
        ) from None


class _Actor:
    """The class of a follower's actor."""

    def gpu(self) -> int:
        return int((ray.get_gpu_ids() or [0])[0])

    def follow(self, module: str, rendezvous: Rendezvous, rank: int) -> None:
        importlib.import_module(module).follow(rendezvous, rank, self.gpu())


class RayActors(RankLauncher):
    """Starts the followers in a placement group. The leader is not an actor, but a bundle on its
    node reserves its resources."""

    def __init__(self, module: str, ranks: int, threads: int, cuda: bool) -> None:
        self._module = module
        self._needs = {"CPU": float(threads)} | ({"GPU": 1.0} if cuda else {})
        self._actors: list[Any] = []
        self._running: list[Any] = []
        self._group: Any = None
        _CONNECTION.acquire(self)
        try:
            node = ray.util.get_node_ip_address()
            self.host = os.environ.get(HOST_IP_VARIABLE) or node
            self._reserve(ranks, node)
            if cuda:
                self.gpu = ray.get(self._new_actor(0).gpu.remote())
        except BaseException:
            self.close()
            raise

    def _reserve(self, ranks: int, node: str) -> None:
        for kind, each in self._needs.items():
            if (have := ray.cluster_resources().get(kind, 0)) < each * ranks:
                raise SetupError(
                    f"{ranks} ranks need {each * ranks:g} {kind}s, but Ray has {have:g}."
                )
        bundles = [self._needs | {f"node:{node}": 0.001}, *[self._needs] * (ranks - 1)]
        self._group = ray.util.placement_group(bundles)
        if not self._group.wait(PLACEMENT_SECONDS):
            raise SetupError(f"Ray found no room for {ranks} ranks within {PLACEMENT_SECONDS} s.")

    def _new_actor(self, rank: int) -> Any:
        options: dict[str, Any] = {
            "num_cpus": self._needs["CPU"],
            "num_gpus": self._needs.get("GPU", 0),
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self._group, rank),
            # NCCL needs to see the GPUs of the other ranks on the host too.
            "runtime_env": {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}},
        }
        self._actors.append(ray.remote(_Actor).options(**options).remote())
        return self._actors[-1]

    def start(self, rendezvous: Rendezvous) -> None:
        for rank in range(1, self._group.bundle_count):
            actor = self._new_actor(rank)
            self._running.append(actor.follow.remote(self._module, rendezvous, rank))

    def check(self) -> None:
        try:
            ray.get(ray.wait(self._running, timeout=0)[0])
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise SetupError(f"A rank ended during start-up: {cause}") from None

    def close(self) -> None:
        group, self._group = self._group, None
        if group is not None and ray.is_initialized():
            ray.util.remove_placement_group(group)  # Ray kills the actors that are in it.
        _CONNECTION.release(self)
