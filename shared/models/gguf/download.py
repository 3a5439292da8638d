"""Finds one variant of a GGUF repository in the hub's cache, and downloads it if needed."""

import glob
import logging
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from baton.shared.errors import SetupError
from baton.shared.models.gguf import files
from baton.shared.models.gguf.header import Header
from baton.shared.models.hashing import short_hash
from baton.shared.models.hub_view import HubView

log = logging.getLogger(__name__)


def downloaded(repository: str, variant: str | None, weights: bool, hub: HubView) -> Path | None:
    """Returns what `download` has returned before, if it is still there. That needs no network."""
    chosen = _choice_path(repository, variant, hub)
    if chosen.is_file() and _is_whole(first := chosen.parents[1] / chosen.read_text()):
        return first
    return header if not weights and (header := chosen.with_suffix(".header")).is_file() else None


def _is_whole(first_shard: Path) -> bool:
    return all(map(Path.is_file, files.shards(first_shard)))


def _in_cache(repository: str, variant: str | None, hub: HubView) -> Path | None:
    """Returns a whole variant that any program has put in the cache. Only the hub knows whether
    the name fits another file better, so this is for when it cannot be asked."""
    for commit in sorted(_cache(repository, hub).glob("snapshots/*"), key=_newest_first):
        if hub.revision not in (None, commit.name):
            continue
        present = {str(path.relative_to(commit)) for path in commit.rglob("*") if path.is_file()}
        found = _candidates(present, variant)
        if len(found) == 1 and present.issuperset(files.shard_names(found[0])):
            return commit / found[0]
    return None


def download(repository: str, variant: str | None, weights: bool, hub: HubView) -> Path:
    """Downloads a variant and returns its first shard. Without `weights`, it returns only the
    start of that file, which holds the tokenizer."""
    from huggingface_hub import list_repo_files, model_info, snapshot_download

    try:
        commit = model_info(repository, revision=hub.revision, token=hub.token).sha
    except Exception:  # The hub's client raises its HTTP library's errors too.
        if found := _in_cache(repository, variant, hub):
            return found
        raise
    present = list_repo_files(repository, revision=commit, token=hub.token)
    name = _choose(repository, present, variant)
    names = files.shard_names(name)
    if missing := [each for each in names if each not in present]:
        raise SetupError(f"{repository} lacks {', '.join(missing)}, so {name} is incomplete.")
    (chosen := _choice_path(repository, variant, hub)).parent.mkdir(parents=True, exist_ok=True)
    if not _is_whole(first := _cache(repository, hub) / f"snapshots/{commit}/{name}"):
        if not weights:
            return _save_header(repository, name, commit, hub, chosen.with_suffix(".header"))
        _check_supported(repository, names, commit, hub)
        log.info("Downloading %s of %s", name, repository)
        patterns = list(map(glob.escape, names))
        snapshot_download(
            repository,
            revision=commit,
            cache_dir=hub.cache,
            allow_patterns=patterns,
            token=hub.token,
        )
    chosen.write_text(f"snapshots/{commit}/{name}")
    return first


def _cache(repository: str, hub: HubView) -> Path:
    from huggingface_hub.file_download import repo_folder_name

    return hub.cache / repo_folder_name(repo_id=repository, repo_type="model")


def _choice_path(repository: str, variant: str | None, hub: HubView) -> Path:
    """Returns the note of which file a name was found to mean."""
    name = short_hash(variant and variant.lower(), *filter(None, [hub.revision]))
    return _cache(repository, hub) / ".baton" / name


def _newest_first(path: Path) -> float:
    return -path.stat().st_mtime


def _candidates(present: Collection[str], variant: str | None) -> list[str]:
    models = files.models_among(present)
    if variant is None:
        return models
    return files.matching(models, variant) or files.drafters_named(present, variant)


def _choose(repository: str, present: Collection[str], variant: str | None) -> str:
    models, found = files.models_among(present), _candidates(present, variant)
    if len(found) == 1:
        return found[0]
    if not models:
        raise SetupError(f"{repository} has no GGUF files. Name it without a variant.")
    if variant is None:
        problem = "has several variants"
    else:
        problem = f"has {'more than one' if found else 'no'} variant {variant}"
    raise SetupError(
        f"{repository} {problem}. Name one as {repository}:VARIANT. These are: "
        f"{files.choices(models)}."
    )


def _save_header(repository: str, name: str, commit: str | None, hub: HubView, path: Path) -> Path:
    (partial := path.with_suffix(".partial")).write_bytes(_header(repository, name, commit, hub)[1])
    return partial.replace(path)


def _check_supported(
    repository: str, names: Sequence[str], commit: str | None, hub: HubView
) -> None:
    """Checks the shards' headers, so that a model that cannot run is not downloaded."""
    from baton.shared.models.gguf.container import Container
    from baton.shared.models.gguf.names import named
    from baton.shared.models.gguf.tokenizer import Vocabulary

    headers = [_header(repository, name, commit, hub)[0] for name in names]
    model = Container.of([Path(repository, name) for name in names], headers)
    named(model)
    Vocabulary(model.metadata)


def _header(repository: str, name: str, commit: str | None, hub: HubView) -> tuple[Header, bytes]:
    """Returns the header of a file on the hub, and the start of the file that holds it."""
    from huggingface_hub import get_session, hf_hub_url, hf_raise_for_status
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    url = hf_hub_url(repository, name, revision=commit)
    with get_session().stream(
        "GET", url, headers=build_hf_headers(token=hub.token), follow_redirects=True, timeout=60
    ) as response:
        hf_raise_for_status(response)
        start = bytearray()

        def chunks() -> Iterator[bytes]:
            for chunk in response.iter_bytes():
                start.extend(chunk)
                yield chunk

        return Header.parse(chunks(), f"{repository}/{name}"), bytes(start)
