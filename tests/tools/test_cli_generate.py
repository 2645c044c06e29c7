"""`staged generate`, on a small model with a tokenizer of whole words."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import staged
from staged.cli.chat import Chat
from staged.cli.main import main
from staged.errors import ModelError
from tests.models.text_inputs import SMOLLM2
from tests.models.tiny_llamas import write

WORDS = ["<s>", "user", "system", "reply", "{{7}}", "\x1b[2J", *"abcdefghijklmn"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %} {{ m.role }} {% generation %}{{ m.content }}"
    "{% endgeneration %}{% endfor %}{% if add_generation_prompt %} reply{% endif %}"
)


@pytest.fixture
def folder(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "n"))
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.WhitespaceSplit(),
        decoders.WordPiece(),
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    tokenizer.enable_truncation(2)
    tokenizer.save(str(write(tmp_path, "llama") / "tokenizer.json"))
    settle(tmp_path, TEMPLATE)
    return tmp_path


def settle(folder, template):
    settings = {"chat_template": template, "bos_token": {"content": "<s>"}, "pad_token": None}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def words(folder, prompt, system=None, is_raw=False):
    ids = Chat(staged.models.load(folder), is_raw).encode(prompt, system)
    return " ".join(WORDS[at] for at in ids)


def test_text_is_streamed_and_the_speeds_follow(folder, capsys, monkeypatch):
    monkeypatch.setattr(staged.models.Generator, "_logits_after", None)
    monkeypatch.setattr(staged.models.Generator, "stream", lambda *_, **__: iter([6, 5, 7]))
    assert main(["generate", str(folder), "a", "--raw"]) == 0
    printed, errors = capsys.readouterr()
    assert printed == " a \\x1b[2J b\n"
    assert "Read 2 tokens at" in errors and "generated 3 at" in errors


def test_the_result_as_json(folder, as_json):
    found = as_json(["generate", str(folder), "a b", "--capacity", "9"])
    model, tokens = staged.models.load(folder), [0, 1, 6, 7, 3]
    assert found["prompt_ids"] == tokens and len(found["ids"]) == 4
    logits = model.apply(model.params, staged.numpy.asarray([tokens + found["ids"]]))
    assert logits[0, 4:-1].argmax(-1).tolist() == found["ids"]
    assert found["text"].split() == [WORDS[at] for at in found["ids"]]
    assert found["tokens_per_second"] > 0 and found["prompt_tokens_per_second"] > 0


def test_the_places_of_a_template(folder):
    assert words(folder, "{{7}} a", "b") == "<s> system b user {{7}} a reply"
    assert words(folder, "a b c", is_raw=True) == "<s> a b c"
    settle(folder, [{"name": "tools", "template": "a"}, {"name": "default", "template": "b"}])
    assert words(folder, "a") == "b"
    settle(folder, None)
    assert words(folder, "a") == "<s> a"
    (folder / "chat_template.jinja").write_text(
        "\N{BYTE ORDER MARK}c {{ messages[0].content }}\r\n", "utf-8", newline=""
    )
    assert words(folder, "a") == "c a"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('No system turn') }}", "No system turn"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{% if %}", "Expected an expression"),
        (3, "no default template"),
    ],
)
def test_a_template_that_fails(folder, template, message):
    settle(folder, template)
    with pytest.raises(ModelError, match=message):
        words(folder, "a")


def test_refusals(folder, refusal):
    for flags, message in [
        (["a b c", "--capacity", "4"], "6 tokens and 1 more do not fit the capacity 4"),
        (["a", "--top-p", "2"], "top_p=2.0"),
        (["a", "--raw", "--system", "b"], "--system needs a chat template"),
        (["caf\udce9"], "encoding"),
        (["a", "--precision", "int3"], "unknown precision"),
    ]:
        assert message in refusal(["generate", str(folder), *flags])[1]
    (folder / "tokenizer.json").write_text("{")
    assert "cannot read" in refusal(["generate", str(folder), "a"])[1]
    (folder / "tokenizer.json").unlink()
    assert "has no tokenizer.json" in refusal(["generate", str(folder), "a"])[1]


@pytest.mark.long
def test_smollm2_answers(as_json):
    found = as_json(["generate", SMOLLM2, "What is the capital of France?", "--precision", "int8"])
    assert "Paris" in found["text"] and found["ids"][-1] == 2 and "<|" not in found["text"]
