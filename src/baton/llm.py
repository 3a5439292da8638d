"""`LLM`: generation inside your own process, with vLLM's interface. docs/python.md describes it."""

import asyncio
import contextlib
import copy
import itertools
import numbers
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple, Self

from baton.inputs import PromptType
from baton.offline import requests
from baton.offline.arguments import options_of
from baton.offline.progress import Progress, UseTqdm
from baton.offline.results import request_output
from baton.outputs import RequestOutput
from baton.runtime.background import BackgroundCore
from baton.sampling_params import SamplingParams
from baton.shared.errors import SetupError
from baton.shared.generation.core import Core
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.request import GenerationRequest
from baton.shared.protocol.task import Task
from baton.shared.text.chat import ChatTemplate
from baton.shared.text.continuation import render_prompt

__all__ = ["LLM"]

Messages = Sequence[Mapping[str, Any]]
ParamsForEach = SamplingParams | Sequence[SamplingParams] | None


class _Asked(NamedTuple):
    """One prompt's request, with what its output needs besides the events."""

    request: GenerationRequest
    prompt: str | None  # for the output, unless the task has the text
    detokenize: bool


class LLM:
    """A model that is ready to generate. It gives the same tokens and logprobs as a server.

    A wrong argument raises `ValueError` or `TypeError`, and a failed engine `RuntimeError`.
    Several threads may call one `LLM` at once, and their prompts are then batched together.
    """

    def __init__(
        self, model: str | os.PathLike[str], *, seed: int | None = 0, **engine_args: Any
    ) -> None:
        """`model` is a hub id, a folder or a GGUF file. `engine_args` are the flags of
        `baton serve` with underscores, such as `tensor_parallel_size=2`."""
        with _public_errors():
            options = options_of(os.fspath(model), {"seed": seed, **engine_args})
            self._background = BackgroundCore(options)
        self._request_ids = itertools.count()
        self._tokenizer: Any = None

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: ParamsForEach = None,
        *,
        use_tqdm: UseTqdm = True,
        lora_request: None = None,
        priority: Sequence[int] | None = None,
        tokenization_kwargs: None = None,
    ) -> list[RequestOutput]:
        """Completes the prompts in one batch, and returns their outputs in the same order.
        `sampling_params` is one for all the prompts, or a list with one for each."""
        _refuse(
            lora_request=lora_request is not None,
            tokenization_kwargs=tokenization_kwargs is not None,
        )

        def ask(given: object, params: requests.Params) -> _Asked:
            prompt = requests.read_prompt(given)
            request = requests.completion_request(prompt, params)
            return _Asked(request, prompt.prompt, params.detokenize)

        return self._run(_each_prompt(prompts), sampling_params, ask, use_tqdm, priority)

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: ParamsForEach = None,
        use_tqdm: UseTqdm = True,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        chat_template_content_format: Literal["auto"] = "auto",
        continue_final_message: bool = False,
        lora_request: None = None,
        priority: Sequence[int] | None = None,
        tokenization_kwargs: None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or a list of them, through the model's chat template."""
        _refuse(
            chat_template_content_format=chat_template_content_format != "auto",
            lora_request=lora_request is not None,
            tokenization_kwargs=tokenization_kwargs is not None,
        )
        text = self._background.core.text
        with _public_errors():
            template = chat_template and ChatTemplate(text.tokenizer, chat_template)
        shared = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
        }

        def ask(given: object, params: requests.Params) -> _Asked:
            conversation = requests.read_conversation({"messages": given, **shared})
            prompt = (
                render_prompt(template.render, text.adapted(conversation))
                if template
                else conversation
            )
            return _Asked(requests.chat_request(prompt, params), None, params.detokenize)

        is_one = len(messages) > 0 and not isinstance(messages[0], list | tuple)
        return self._run(
            [messages] if is_one else messages, sampling_params, ask, use_tqdm, priority
        )

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without `sampling_params` uses: the checkpoint's generation_config.json."""
        defaults = self._background.core.planner.defaults
        return SamplingParams(
            temperature=defaults.temperature,
            top_k=defaults.top_k,
            top_p=defaults.top_p,
            min_p=defaults.min_p,
            repetition_penalty=defaults.repetition_penalty,
            max_tokens=defaults.max_new_tokens or SamplingParams.max_tokens,
        )

    def get_tokenizer(self) -> Any:
        """A copy of the model's tokenizer, as transformers has read it."""
        if self._tokenizer is None:
            self._tokenizer = copy.deepcopy(self._background.core.text.tokenizer.pretrained)
        return self._tokenizer

    def update_weights_from_disk(self, model_path: str | os.PathLike[str]) -> str:
        """Goes on with the weights in that folder or GGUF file, and returns their fingerprint.
        Calls that are running finish with the old weights, which stay if this raises."""
        path = os.fspath(model_path)
        with _public_errors():
            return self._background.run(lambda core: core.control.update_weights(path))

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """Empties the prefix cache, and with `reset_connector` the one on disk too. Running calls
        never stand in its way, so `reset_running_requests` has no effect."""
        self._background.run(lambda core: core.control.reset_prefix_cache(reset_connector))
        return True

    def close(self) -> None:
        """Frees the model and ends its threads and ranks, as deleting the `LLM` also does."""
        self._background.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(
        self,
        prompts: Sequence[object],
        given: ParamsForEach,
        ask: Callable[[object, requests.Params], _Asked],
        use_tqdm: UseTqdm,
        priorities: Sequence[int] | None,
    ) -> list[RequestOutput]:
        if priorities is not None and len(priorities) != len(prompts):
            raise ValueError(f"priority has {len(priorities)} values for {len(prompts)} prompts.")
        asked = []
        for number, params in enumerate(self._params_for_each(given, len(prompts))):
            with _public_errors(number, len(prompts)):
                one = ask(prompts[number], params)
                priority = 0 if priorities is None else requests.read_priority(priorities[number])
                asked.append(one._replace(request=replace(one.request, priority=priority)))
        tasks = self._background.run(lambda core: _plan(core, asked))
        ids = [str(next(self._request_ids)) for _ in tasks]
        with contextlib.closing(Progress(len(tasks), use_tqdm)) as progress:
            return self._background.run(lambda core: _generate(core, ids, asked, tasks, progress))

    def _params_for_each(self, given: ParamsForEach, count: int) -> list[requests.Params]:
        given = self.get_default_sampling_params() if given is None else given
        with _public_errors():
            if not isinstance(given, Sequence):
                return [requests.read_params(given)] * count
            if len(given) != count:
                raise ValueError(f"There are {count} prompts, but {len(given)} sampling_params.")
            return list(map(requests.read_params, given))


def _refuse(**is_set: bool) -> None:
    """Raises if an argument that Baton lacks is set. vLLM scripts often pass their defaults."""
    for name in filter(is_set.get, is_set):
        raise ValueError(f"{name} is not supported.")


def _each_prompt(prompts: Any) -> Sequence[object]:
    """A text, a dict and a list of token ids are each one prompt. Anything else holds several."""
    if isinstance(prompts, str | Mapping):
        return [prompts]
    each = prompts.tolist() if hasattr(prompts, "tolist") else list(prompts)
    return [each] if each and isinstance(each[0], numbers.Integral) else each


async def _plan(core: Core, asked: list[_Asked]) -> list[Task]:
    """Plans all the prompts before any runs, so that a bad one wastes no work."""
    tasks = []
    for number, each in enumerate(asked):
        with _public_errors(number, len(asked)):
            tasks.append(await core.planner.plan(each.request))
    return tasks


async def _generate(
    core: Core, ids: list[str], asked: list[_Asked], tasks: list[Task], progress: Progress
) -> list[RequestOutput]:
    def token_text(token: int) -> str:
        return core.text.tokenizer.token_bytes(token).decode(errors="replace")

    async def answer(number: int) -> RequestOutput:
        task, (_, prompt, detokenize) = tasks[number], asked[number]
        with _public_errors(number, len(tasks)):
            events = await core.events(task)
        prompt = task.prompts[0].text or prompt
        output = request_output(
            ids[number], prompt, task, events, token_text if detokenize else None
        )
        progress.add(output)
        return output

    try:
        async with core.control.gate.passage(), asyncio.TaskGroup() as group:
            answers = [group.create_task(answer(number)) for number in range(len(tasks))]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [each.result() for each in answers]


@contextlib.contextmanager
def _public_errors(number: int = 0, prompts: int = 1) -> Iterator[None]:
    """Raises the exceptions that vLLM's users expect, and names the prompt among several."""
    try:
        yield
    except SetupError as error:
        raise ValueError(str(error)) from None
    except ApiError as error:
        if error.status >= 500:
            raise RuntimeError(str(error)) from None
        raise ValueError(f"Prompt {number}: {error}" if prompts > 1 else str(error)) from None
