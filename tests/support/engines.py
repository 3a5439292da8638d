"""An `LLM` inside the test's process, with what tests need besides its public methods."""

from typing import NamedTuple
from unittest import mock

from baton import LLM, SamplingParams
from baton.runtime.policy import INDEXERS
from baton.shared.engine.runner import RolePolicy


def greedy(max_tokens, logprobs=0, **others):
    settings = {"temperature": 0, "ignore_eos": True} | others
    return SamplingParams(max_tokens=max_tokens, logprobs=logprobs, **settings)


class Generated(NamedTuple):
    token: int
    logprobs: dict  # of the token and of the most likely ones

    @property
    def logprob(self):
        return self.logprobs[self.token].logprob


class LocalLLM(LLM):
    def __init__(self, model, **engine_args):
        """The default drafts and passes depend on the clock, so a test has to ask for them."""
        plain = {"speculative_config": {"method": "none"}, "num_scheduler_steps": 1}
        super().__init__(model, **plain | engine_args)

    @classmethod
    def with_drafter(cls, make_drafter, model, **engine_args):
        policy = RolePolicy(INDEXERS, make_drafter)
        with mock.patch("baton.runtime.engine.policy", return_value=policy):
            return cls(model, **engine_args)

    @property
    def engine(self):
        return self._background.core.engine

    @property
    def tokenizer(self):
        return self._background.core.text.tokenizer

    def on_its_loop(self, work):
        return self._background.run(work)

    def metric(self, name):
        labels = {"model_name": self._background.core.identity.names[0], "engine": "0"}
        return self.engine.metrics.registry.get_sample_value(name, labels)

    def answers(self, requests):
        """The generated tokens for each pair of a prompt and its parameters, in one batch."""
        outputs = self.generate(*zip(*requests, strict=True), use_tqdm=False)
        if disk := self.engine.disk:
            self.on_its_loop(lambda _: disk.flush())
        assert self.metric("vllm:kv_cache_usage_perc") == 0
        answers = (output.outputs[0] for output in outputs)
        return [list(map(Generated, each.token_ids, each.logprobs)) for each in answers]

    def answer(self, prompt, params):
        return self.answers([(prompt, params)])[0]

    def one_by_one(self, requests):
        return [self.answer(*request) for request in requests]
