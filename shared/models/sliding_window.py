"""Accepts a sliding window only where it makes no difference."""

from baton.shared.errors import SetupError
from baton.shared.models.config import ModelConfig
from baton.shared.models.rope import context_length


def check_window(config: ModelConfig, max_model_len: int | None) -> None:
    """Baton attends to every token, so it refuses a window that a request could outgrow."""
    if not _has_window(config):
        return
    context = max_model_len or context_length(config)
    if (window := config.integer("sliding_window", default=context)) < context:
        raise SetupError(
            f"config.json: sliding_window = {window} is not supported for a context of {context} "
            f"tokens. Add --max-model-len {window}, within which the window changes nothing."
        )


def _has_window(config: ModelConfig) -> bool:
    """Whether transformers would obey sliding_window in any layer."""
    match config.text("model_type"):
        case "mistral" | "mixtral":
            return True
        case "qwen3_moe":
            return config.flag("use_sliding_window")
        case "qwen2" | "qwen3":
            return "sliding_attention" in config.texts("layer_types")
    return False
