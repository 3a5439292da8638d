import random

import pytest
import tokenizers
from transformers import AutoTokenizer

from baton.shared.models.hub import locate
from baton.shared.protocol.errors import ApiError
from baton.shared.protocol.messages import Conversation, Message
from baton.shared.text.chat import ChatTemplate
from baton.shared.text.detokenizer import Detokenizer
from baton.shared.text.stops import StopMatcher
from baton.shared.text.tokenizer import Tokenizer
from tests.support.models import GRANITE, SMOL


def detokenize(tokenizer, prompt, tokens):
    detokenizer = Detokenizer(tokenizer, prompt, tokenizer.special)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


def test_pieces_of_random_tokens_add_up_to_the_whole_text():
    rng, tokenizer = random.Random(0), Tokenizer(locate(SMOL, weights=False))
    fragments = tokenizer.encode("🦜漢é")
    for _ in range(300):
        pool = [*fragments, *rng.sample(range(300), 5), *rng.sample(range(49152), 3)]
        tokens = rng.choices(pool, k=20)
        whole = tokenizer.decode([token for token in tokens if token not in tokenizer.special])
        assert "".join(detokenize(tokenizer, [100], tokens)) == whole


def test_sentencepiece_keeps_its_spaces_and_its_byte_tokens(tmp_path):
    pieces = ["▁one", "▁two", "<0xE6>", "<0xBC>", "<0xA2>"]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, []))
    steps = tokenizers.decoders
    inner.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    inner.save(str(tmp_path / "tokenizer.json"))
    tokenizer, tokens = Tokenizer(tmp_path), [1, 2, 3, 4, 2, 3, 4, 0]
    assert detokenize(tokenizer, [0], tokens) == [" two", "", "", "漢", "", "", "漢", " one", ""]
    assert b"".join(map(tokenizer.token_bytes, tokens)).decode() == " two漢漢 one"


def test_a_stop_cuts_the_text_at_the_same_place_however_it_arrives():
    rng = random.Random(0)
    for _ in range(2000):
        text, stop = ("".join(rng.choices("ab", k=k)) for k in (12, rng.randint(1, 5)))
        matcher, sent, rest, found = StopMatcher([stop], include_stop=False), "", text, None
        while rest and not found:
            size = rng.randint(1, 4)
            piece, found = matcher.push(rest[:size])
            sent, rest = sent + piece, rest[size:]
        assert sent + matcher.flush() == text.partition(stop)[0]
        assert bool(found) == (stop in text)


@pytest.mark.parametrize("model", [GRANITE, SMOL])
def test_a_conversation_is_rendered_as_transformers_renders_it(model):
    folder = locate(model, weights=False)
    turns = [
        ("system", "Be brief."),
        ("user", "Hi {{ 1 }}"),
        ("assistant", "Hello"),
        ("user", "é?"),
    ]
    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        [{"role": role, "content": text} for role, text in turns],
        tokenize=False,
        add_generation_prompt=True,
    )
    conversation = Conversation(messages=[Message(*turn) for turn in turns])
    assert ChatTemplate(folder).render(conversation) == expected


def test_a_template_cannot_leave_its_sandbox(tmp_path):
    template = ChatTemplate(tmp_path, "{{ messages.__class__.__mro__[1].__subclasses__() }}")
    with pytest.raises(ApiError, match="unsafe"):
        template.render(Conversation(messages=[Message("user", "hi")]))


def test_a_template_file_saved_on_windows_reads_the_same(tmp_path):
    source = (
        "{% for m in messages %}\n{% generation %}{{ m.content }}{% endgeneration %}!\n{% endfor %}"
    )
    (tmp_path / "t.jinja").write_text(source, encoding="utf-8-sig", newline="\r\n")
    template = ChatTemplate(tmp_path, str(tmp_path / "t.jinja"))
    assert template.render(Conversation(messages=[Message("user", "hi")])) == "hi!\n"
