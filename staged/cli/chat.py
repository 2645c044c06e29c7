"""Turns a prompt into a language model's tokens, and its tokens into text."""

from __future__ import annotations

import datetime
import json
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NoReturn

from staged.errors import ArgumentError, ModelError
from staged.models.config import read_object
from staged.models.language import LanguageModel
from staged.support.extras import optional_import

_SETTINGS = "tokenizer_config.json"
#: Marks a reply in a template, for training. It does not change the text.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})")
#: Enough tokens before a piece of text to tell whether it starts with a space.
_CONTEXT = 8


class Chat:
    """A model's tokenizer, and its chat template unless it has none or `is_raw`."""

    def __init__(self, model: LanguageModel, is_raw: bool) -> None:
        self._name, self._library = model.name, optional_import("tokenizers")
        if (path := model.file("tokenizer.json")) is None:
            raise ModelError(
                f"{model.checkpoint} has no tokenizer.json",
                "Save its tokenizer there, with transformers' save_pretrained.",
            )
        try:
            self._tokenizer = self._library.Tokenizer.from_str(path.read_text("utf-8-sig"))
        except Exception as error:  # The library raises no narrower class.
            raise ModelError(f"cannot read {path}: {error}") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        settings = None if is_raw else model.file(_SETTINGS)
        self._settings = read_object(settings) if settings else {}
        self._template = None if is_raw else _template(model, self._settings)

    def encode(self, prompt: str, system: str | None) -> list[int]:
        if system is not None and self._template is None:
            raise ArgumentError("--system needs a chat template, and none is in use")
        text = prompt if self._template is None else self._rendered(prompt, system)
        if re.search("[\ud800-\udfff]", text):
            raise ArgumentError("the prompt is not text in this terminal's encoding")
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=not self._template).ids
        return ids

    def decode(self, prompt: Sequence[int], ids: Iterable[int]) -> Iterator[str]:
        """The text of `ids`, as each character is complete."""
        stream = self._library.decoders.DecodeStream(skip_special_tokens=True)
        for token in () if self._template else prompt[-_CONTEXT:]:
            stream.step(self._tokenizer, token)
        return (stream.step(self._tokenizer, token) or "" for token in ids)

    def _rendered(self, prompt: str, system: str | None) -> str:
        """A template is code from the checkpoint, so it runs in a sandbox."""
        environment = optional_import("jinja2.sandbox").ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        turns = {"system": system, "user": prompt}.items()
        tokens = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in self._settings.items()
            if name.endswith("_token") and token
        }
        try:
            source = _GENERATION_TAG.sub(r"\1with", str(self._template))
            text: str = environment.from_string(source).render(
                messages=[{"role": role, "content": x} for role, x in turns if x is not None],
                add_generation_prompt=True,
                tools=None,
                documents=None,
                raise_exception=_refuse,
                strftime_now=lambda form: datetime.datetime.now().strftime(form),
                **tokens,
            )
        except Exception as error:  # A template can raise anything.
            raise ModelError(
                f"the chat template of {self._name} failed: {error}", "--raw does without it."
            ) from error
        return text


def _template(model: LanguageModel, settings: dict[str, Any]) -> str | None:
    # A repository has one or the other, and asking the hub for a file that it lacks takes time.
    is_settled = "chat_template" in settings and isinstance(model.checkpoint, str)
    try:
        path = None if is_settled else model.file("chat_template.jinja")
    except ModelError as error:
        warnings.warn(f"{error.args[0]}, so no chat template is used", RuntimeWarning, stacklevel=1)
        path = None
    try:
        found = path.read_text("utf-8-sig") if path else settings.get("chat_template")
    except UnicodeError as error:
        raise ModelError(f"cannot read {path}: it is not UTF-8") from error
    if isinstance(found, list):
        named = (x for x in found if isinstance(x, dict) and x.get("name") == "default")
        found = next(named, {}).get("template", found)
    if not isinstance(found, str | None):
        raise ModelError(f"in {model.file(_SETTINGS)}, chat_template has no default template")
    return found or None


def _to_json(value: Any, **options: Any) -> str:
    """Jinja's own filter escapes characters for HTML."""
    return json.dumps(value, **{"ensure_ascii": False, **options})


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
