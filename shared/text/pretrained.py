"""Has transformers read a checkpoint's tokenizer and chat templates. No code of the checkpoint's is
ever run. transformers is imported only when a tokenizer is loaded, since that takes a second."""

import json
import tempfile
from pathlib import Path
from typing import Any

from baton.shared.errors import SetupError
from baton.shared.models.gguf.description import write_tokenizer
from baton.shared.models.model_folder import read_json
from baton.shared.text import kimi_vocabulary

_SETTINGS = ("config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_NAMED_TEMPLATES = "additional_chat_templates"
FILES = "tokenizer.json, tokenizer.model, Kimi's tiktoken.model, or vocab.json with merges.txt"


def load(folder: Path) -> Any:
    """Returns transformers' tokenizer, which needs the folder no longer. A GGUF model's first file
    may stand for the folder."""
    try:
        with tempfile.TemporaryDirectory(prefix="baton-tokenizer-") as clean:
            (write_tokenizer if folder.is_file() else _copy_as_utf8)(folder, Path(clean))
            pretrained = _from_pretrained(Path(clean))
    except SetupError:
        raise
    except Exception as error:  # The libraries raise plain `Exception`s too.
        reason = str(error).strip().replace("\n", " ")
        raise SetupError(f"Cannot read the tokenizer ({FILES}) in {folder}: {reason}") from None
    pretrained.name_or_path = str(folder)
    return pretrained


def read_template(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except (UnicodeDecodeError, OSError) as error:
        raise SetupError(f"Cannot read the chat template {file}: {error}") from None


def _copy_as_utf8(folder: Path, copy: Path) -> None:
    """Some editors begin a file with a byte order mark, which transformers refuses in JSON and
    would put into every prompt in a template. Files that nobody edits are only linked."""
    (copy / _NAMED_TEMPLATES).mkdir()
    for file in (*folder.iterdir(), *folder.glob(f"{_NAMED_TEMPLATES}/*.jinja")):
        target = copy / file.relative_to(folder)
        if file.name in _SETTINGS:
            target.write_text(json.dumps(read_json(file)))
        elif file.suffix == ".jinja":
            target.write_text(read_template(file), encoding="utf-8")
        elif file.is_file():
            target.symlink_to(file.absolute())


def _from_pretrained(folder: Path) -> Any:
    import transformers

    file = folder / "tokenizer_config.json"
    settings = read_json(file) if file.exists() else {}
    whole = folder / "tokenizer.json"
    if not whole.exists() and kimi_vocabulary.is_in(folder, settings):
        whole.write_text(kimi_vocabulary.as_json(folder, settings), encoding="utf-8")
    # A model's own class rebuilds the tokenizer from its vocabulary, and loses steps that it was
    # trained with, such as SmolLM2's splitting of digits. So a tokenizer.json is taken as it is.
    reader: Any = transformers.TokenizersBackend if whole.exists() else transformers.AutoTokenizer
    pretrained = reader.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    if not pretrained.is_fast:
        raise ValueError(f"{type(pretrained).__name__} cannot be converted to a tokenizer.json")
    if pretrained.vocab_size <= len(pretrained.all_special_tokens):
        raise ValueError("there is no vocabulary")  # Some classes make do without their files.
    # transformers 5 passes over this setting if there is a tokenizer.json. DeepSeek-V3 needs it.
    added = pretrained.encode("")
    if settings.get("add_bos_token") and added[:1] != [pretrained.bos_token_id]:
        pretrained.add_eos_token = added[-1:] == [pretrained.eos_token_id]
        pretrained.add_bos_token = True
    return pretrained
