"""A request's reply, whole or streamed, from the jobs of its prompts."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Sequence

from baton.shared.engine.job import Job
from baton.shared.http.server import EventStream
from baton.shared.protocol import handoff, routed
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.replies import DONE, Json, event, usage
from baton.shared.protocol.requests import ChatRequest, CompletionRequest
from baton.shared.protocol.sampling import Output
from baton.shared.server.choices import ChatChoice, Choice, CompletionChoice
from baton.shared.server.logprobs import Logprobs
from baton.shared.server.planning import Prompt


class Reply:
    """Choice i is sample i % n of prompt i // n."""

    def __init__(
        self,
        request: CompletionRequest | ChatRequest,
        pinned: routed.Pinned,
        model: str,
        work: Sequence[tuple[Prompt, Job]],
        logprobs: Logprobs,
    ) -> None:
        def choice(index: int) -> Choice:
            prompt, job = work[index // request.n]
            if isinstance(request, ChatRequest):
                name = f"{pinned.id[:16]}_{index}"
                return ChatChoice(request, prompt, job.scores, logprobs, name)
            return CompletionChoice(request, prompt, job.scores, logprobs)

        self._is_chat = chat = isinstance(request, ChatRequest)
        chat_object = "chat.completion.chunk" if request.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{pinned.id}",
            "created": pinned.created,
            "model": model,
            "object": chat_object if chat else "text_completion",
        }
        self._request = request
        self._jobs = [job for _, job in work]
        self._choices = [choice(index) for index in range(len(work) * request.n)]
        self._generated = 0

    def replay(self, sent: list[list[int]]) -> None:
        """Goes through the tokens that the client has had already, for what they leave behind."""
        n = self._request.n
        if len(sent) > len(self._choices):
            raise ApiError(f"{handoff.FIELD} holds tokens for too many choices.", handoff.FIELD)
        for number, job in enumerate(self._jobs):
            for output in job.replay(sent[number * n : (number + 1) * n]):
                self._chunk(number * n + output.index, output)

    async def whole(self) -> Json:
        outputs: list[list[Output]] = [[] for _ in self._choices]
        async with self._outputs() as coming:
            async for index, output in coming:
                outputs[index].append(output)
        choices = [
            self._add(index, own, streamed=False) for index, own in enumerate(outputs) if own
        ]
        reply = self._body(choices) | self._usage()
        if tickets := [job.ticket for job in self._jobs if job.ticket]:
            reply[handoff.FIELD] = handoff.Ticket.joined(tickets)
        return reply

    async def stream(self, stream: EventStream, marked: bool) -> None:
        """The headers wait for the first token, so an earlier failure still gets its own status."""
        options = self._request.stream_options
        try:
            async with self._outputs() as coming:
                async for index, output in coming:
                    chunk = self._chunk(index, output)
                    chunk |= self._usage() if options.continuous_usage_stats else {}
                    mark = routed.token_mark(index, output.sampled.token) if marked else b""
                    await stream.send(mark + event(chunk))
            ending = event(self._body([]) | self._usage()) if options.include_usage else b""
        except ApiError as error:
            if not stream.response.prepared:
                raise
            if marked and error.status == 503:
                stream.abort()  # The router takes the request elsewhere.
            ending = event(error.body())
        await stream.send((routed.END_MARK if marked else b"") + ending + DONE)

    def _chunk(self, index: int, output: Output) -> Json:
        return self._body([self._add(index, [output], streamed=True)])

    def _add(self, index: int, outputs: Sequence[Output], streamed: bool) -> Json:
        self._generated += 0 if self._request.wants_no_tokens else len(outputs)
        return {"index": index} | self._choices[index].add(outputs, streamed)

    def _body(self, choices: list[Json]) -> Json:
        body: Json = self._head | {"choices": choices}
        for choice in choices if self._is_chat else ():  # vLLM has a chat's at the top.
            if "prompt_logprobs" in choice:
                body["prompt_logprobs"] = choice.pop("prompt_logprobs")
        return body

    def _usage(self) -> Json:
        prompt = sum(len(job.prompt) for job in self._jobs)
        cached = sum(job.cached_tokens for job in self._jobs)
        return {"usage": usage(prompt, self._generated, cached)}

    def _outputs(self) -> "contextlib.aclosing[AsyncGenerator[tuple[int, Output], None]]":
        """Each with its choice, as they come."""
        only, *others = self._jobs
        return contextlib.aclosing(_merged(self._jobs) if others else _numbered(only, 0))


async def _numbered(job: Job, number: int) -> AsyncGenerator[tuple[int, Output], None]:
    async for output in job:
        yield number * job.samples + output.index, output


async def _merged(jobs: Sequence[Job]) -> AsyncGenerator[tuple[int, Output], None]:
    queue: asyncio.Queue[tuple[int, Output] | asyncio.Task[None]] = asyncio.Queue()

    async def forward(job: Job, number: int) -> None:
        async for item in _numbered(job, number):
            queue.put_nowait(item)

    tasks = {asyncio.create_task(forward(job, number)) for number, job in enumerate(jobs)}
    for task in tasks:
        task.add_done_callback(queue.put_nowait)
    try:
        while tasks:
            if isinstance(item := await queue.get(), tuple):
                yield item
            else:
                tasks.remove(item)
                item.result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
