"""The text side of a checkpoint, with a planner, for answers that a test writes itself."""

import json

from baton.shared.dialects import chat
from baton.shared.generation.defaults import Defaults
from baton.shared.generation.identity import Identity
from baton.shared.generation.model_text import ModelText
from baton.shared.generation.planner import Planner
from baton.shared.models.config import WRAPPERS
from baton.shared.options import PromptOptions
from baton.shared.protocol.sampling import Sampled
from baton.shared.text.output import OutputProcessor
from tests.support.grammars import allowed
from tests.support.vocabularies import save_tokenizer

HI = {"messages": [{"role": "user", "content": "Hi"}]}


def save_checkpoint(folder, model_type, special=(), **settings):
    save_tokenizer(folder, extra_special_tokens=list(special), **settings)
    wrapped = {"text_config": {}} if model_type in WRAPPERS else {}
    (folder / "config.json").write_text(json.dumps({"model_type": model_type} | wrapped))
    return folder


class CheckpointText:
    def __init__(self, folder, vocabulary=1000, **options):
        options = PromptOptions(**options)
        self.text = ModelText(folder, vocabulary, options)
        self.planner = Planner(self.text, Defaults(), options, Identity(("m",), "", {}), 4000)

    def prompt(self, **fields):
        (conversation,) = chat.read(HI | fields).inputs().prompts
        return self.text.template.render(conversation)

    async def reply(self, text, **fields):
        """What a client gets if the model writes `text`, or None if the grammar forbids that."""
        task = await self.planner.plan(chat.parse(HI | fields))
        grammar = task.grammar and await self.text.grammars.matcher(task.grammar)
        output, found = OutputProcessor(task, 0, self.text.tokenizer, grammar), {}
        for token in self.text.tokenizer.encode(text, False):
            if grammar and not allowed(*output.grammar.masks([]), token):
                return None
            event = output.push(Sampled(token))
            for kind, piece in event.parts:
                found[kind] = found.get(kind, "") + piece
            if event.finish_reason:
                return found
        raise AssertionError("The answer has not ended.")
