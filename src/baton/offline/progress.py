"""The progress bar of `LLM`, with vLLM's text."""

import time
from collections.abc import Callable
from typing import Any

from tqdm.auto import tqdm

from baton.outputs import RequestOutput

UseTqdm = bool | Callable[..., Any]  # whether to show a bar, or what makes one


class Progress:
    def __init__(self, prompts: int, use_tqdm: UseTqdm) -> None:
        make = use_tqdm if callable(use_tqdm) else tqdm
        self._start = time.perf_counter()
        self._input = self._output = 0
        self._bar = None
        if use_tqdm:
            self._bar = make(total=prompts, desc="Processed prompts", dynamic_ncols=True)

    def add(self, output: RequestOutput) -> None:
        if self._bar is None:
            return
        self._input += len(output.prompt_token_ids)
        self._output += sum(len(each.token_ids) for each in output.outputs)
        seconds = time.perf_counter() - self._start
        rates = f"{self._input / seconds:.2f} toks/s, output: {self._output / seconds:.2f} toks/s"
        self._bar.set_postfix_str(f"est. speed input: {rates}", refresh=False)
        self._bar.update(1)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
