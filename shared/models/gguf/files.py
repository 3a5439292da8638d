"""The names of GGUF files: which are shards of one model, and which variant a name asks for."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from baton.shared.errors import SetupError

_SHARD = re.compile(r"(.*)-(\d{5})(-of-(\d{5})\.gguf)", re.IGNORECASE)
_DRAFTERS = "mtp-", "eagle3-", "dflash-", "dspark-"  # how the names of their files start
_PRECISION = re.compile(r"(?<![a-z0-9])([it]?q\d|b?fp?(16|32)|(mx|nv)fp4)", re.IGNORECASE)


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def shard_names(name: str) -> list[str]:
    """Returns the names of all of a model's files, given any one of them."""
    if not (shard := _SHARD.fullmatch(name)) or not 1 <= int(shard[2]) <= int(shard[4]):
        return [name]
    stem, _, ending, count = shard.groups()
    return [f"{stem}-{number:05}{ending}" for number in range(1, int(count) + 1)]


def shards(file: Path) -> list[Path]:
    return [file.with_name(name) for name in shard_names(file.name)]


def first_shard(file: Path) -> Path:
    """Returns the path that stands for the model which `file` belongs to, if no shard is missing.

    Any link on the way to the file may be the one with a shard's name, since the hub's cache and
    git-annex give the files themselves names of their own.
    """
    links = [file.parent.resolve() / file.name]
    while links[-1].is_symlink():
        target = links[-1].parent / links[-1].readlink()
        links.append(target.parent.resolve() / target.name)
    if not (splits := [files for files in map(shards, links) if len(files) > 1]):
        return next((link for link in reversed(links) if is_gguf(link.name)), links[0])
    for files in splits:
        if not (missing := [each.name for each in files if not each.is_file()]):
            return files[0]
    raise SetupError(
        f"The model is split into {len(files)} files, and {files[0].parent} lacks "
        f"{', '.join(missing)}. Download all of them."
    )


def models_among(names: Iterable[str]) -> list[str]:
    """Returns the first shard of each model that the files belong to."""
    models = (name for name in names if is_gguf(name) and not _is_auxiliary(name))
    return sorted({shard_names(name)[0] for name in models})


def drafters_named(names: Iterable[str], wanted: str) -> list[str]:
    """Returns the first shard of each drafter whose file is `wanted`. No variant stands for one."""
    drafters = (name for name in names if PurePosixPath(name).name.lower().startswith(_DRAFTERS))
    firsts = sorted({shard_names(name)[0] for name in drafters if is_gguf(name)})
    return matching(firsts, wanted) if is_gguf(wanted) else []


def _is_auxiliary(name: str) -> bool:
    """Vision projectors, drafters and importance matrices are published beside the models. A
    model's own name may say that it was quantised with such a matrix."""
    base = PurePosixPath(name).name.lower()
    is_imatrix = "imatrix" in base and not _PRECISION.search(base)
    return is_imatrix or "mmproj" in base or base.startswith((".", *_DRAFTERS))


def model_in(folder: Path) -> Path | None:
    """Returns the folder's one GGUF model, or None if it has none. A download from the hub may
    have put it in a sub-folder that is named after its variant."""
    inner = (path for path in folder.glob("*/*") if _PRECISION.search(path.parent.name))
    for paths in (folder.iterdir(), inner):
        names = (str(path.relative_to(folder)) for path in paths if path.is_file())
        if len(models := models_among(names)) > 1:
            raise SetupError(f"{folder} holds several models. Name one file: {', '.join(models)}.")
        if models:
            return first_shard(folder / models[0])
    return None


def _stem(name: str) -> str:
    shard = _SHARD.fullmatch(name)
    return shard[1] if shard else name[: -len(".gguf")]


def variant_of(name: str) -> str:
    """Returns the end of a model's name from its precision on, such as Q4_K_M or UD-Q4_K_XL. If the
    file's name has none, its folder's may."""
    parts = PurePosixPath(_stem(name)).parts
    for part in reversed(parts):
        if found := list(_PRECISION.finditer(part)):
            start = found[-1].start()
            return part[start - 3 if part[:start].upper().endswith("UD-") else start :]
    return parts[-1]


def matching(models: Iterable[str], variant: str) -> list[str]:
    """Returns the models that `variant` names, in any case. It is a file's name or a whole variant.
    Failing that, it may be the last words of a name. Of a model that is published both whole and
    in shards, it names the whole file."""
    wanted = variant.lower()

    def names_file(model: str) -> bool:
        names = *shard_names(model), _stem(model)
        return any(f"/{name.lower()}".endswith(f"/{wanted}") for name in names)

    def ends_name(model: str) -> bool:
        return _stem(model).lower().endswith(tuple(mark + wanted for mark in "-."))

    models = list(models)
    found = (
        [model for model in models if model == variant]
        or list(filter(names_file, models))
        or [model for model in models if variant_of(model).lower() == wanted]
        or list(filter(ends_name, models))
    )
    whole = {_stem(model) for model in found if not _SHARD.fullmatch(model)}
    return [model for model in found if not (_SHARD.fullmatch(model) and _stem(model) in whole)]


def choices(models: Iterable[str]) -> str:
    """Lists a name for each model that `matching` finds it by."""
    models = list(models)
    variants = [variant_of(model) for model in models]
    return ", ".join(
        variant if matching(models, variant) == [model] else model
        for model, variant in zip(models, variants, strict=True)
    )
