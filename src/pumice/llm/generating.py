"""What a `CausalLM` does once it is on a device: generating and scoring."""

import sys
import threading
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pumice import archive
from pumice.errors import InputError, OutOfMemoryError, UnsupportedError
from pumice.execution.freeing import freeing_on_failure
from pumice.execution.host import is_torch_tensor
from pumice.ir import Array
from pumice.llm import tokenizing
from pumice.llm.cache import Shapes
from pumice.llm.decoding import Decoding, Drafter
from pumice.llm.engine.engine import Engine
from pumice.llm.engine.starting import start_engine
from pumice.llm.host_rules import rules_for
from pumice.llm.inputs import generator_of, ids_of, like, mask_of
from pumice.llm.overlapping import Calls, continued, suits_engine
from pumice.llm.prompt_lookup import looked_up
from pumice.llm.reply import Reply
from pumice.llm.request import Request
from pumice.llm.session import Session
from pumice.llm.settings import settle
from pumice.llm.steps import MOST_VERIFIED, Sampler
from pumice.program.compiled import Compiled
from pumice.program.report import Report, report_of
from pumice.vulkan.opening import is_forked

_SHARED_BATCH_SIZES = (4, 16)
"""For calls that overlap. They are few, as those calls wait while each is compiled."""
_SHARED_TEXTS = 4
"""Their cache has room for so many texts of the full length."""


class Generating(Compiled):
    _entry: archive.Entry
    _about: archive.LanguageModel
    _shapes: Shapes
    _trusted: bool
    _sessions: dict[int, Session]
    _calls: Calls
    _engine: Engine | None = None
    _has_tried_engine = False
    _context: int | None = None
    """The model's own limit on tokens. A saved file does not hold it."""
    _loaded_tokenizer: Any = None

    @property
    def max_length(self) -> int:
        return self._shapes.capacity

    @property
    def report(self) -> Report:
        """Of the step that makes one token for one sequence. Its weights include the cache."""
        with self._in_use():
            return report_of(self._session(1).decoders(self._usual_sampler())[1], {})

    def generate(
        self,
        input_ids: Any,
        attention_mask: Any = None,
        *,
        streamer: Any = None,
        seed: int | None = None,
        **chosen: Any,
    ) -> Any:
        """The prompt and its continuation, as from transformers' `generate`.

        It takes transformers' arguments and the fields of its generation config, whose defaults come from the
        model's. What it does not implement, such as beam search, it refuses by name. Without a `seed`,
        sampling follows `torch.manual_seed`.

        What the prompt shares with the last call's text, as a chat's earlier turns, is not computed again.
        Calls from several threads are batched together, token by token.
        """
        ids, as_given = ids_of(input_ids), like(input_ids)
        settings = settle(self._about.generation, chosen, ids.shape[1], self.max_length, self._context)
        pad, device = settings.pad, input_ids.device if is_torch_tensor(input_ids) else None
        infers_padding = attention_mask is None and pad is not None and pad not in settings.eos
        valid = ids != pad if infers_padding else mask_of(attention_mask, ids)
        ids, valid = (x.repeat(settings.num_return_sequences, 0) for x in (ids, valid))
        vocabulary, tokenizer = self._shapes.vocabulary, chosen.get("tokenizer")
        rules = rules_for(settings, ids, valid, vocabulary, lambda: self._tokenizer(tokenizer), device)
        if rules is not None:
            settings = replace(settings, new_tokens=max(rules.max_length - ids.shape[1], 1))
            if rules.max_length > self.max_length:
                raise InputError(
                    f"stopping_criteria: {rules.max_length} tokens do not fit in max_length={self.max_length}"
                )
        uniforms = generator_of(seed, settings.do_sample).random((settings.new_tokens, len(ids)), np.float32)
        request = Request(ids, valid, settings, uniforms.T)
        reply = Reply(request, rules)
        try:
            with self._steps(request, reply) as steps:
                if streamer is not None:
                    streamer.put(as_given(reply.text))
                for tokens in map(reply.add, steps):
                    if streamer is not None:
                        streamer.put(as_given(tokens))
                    if reply.has_ended:
                        break
        finally:
            if streamer is not None:  # even after an error, or whoever reads it would wait for ever
                streamer.end()
        if rules is not None and settings.outputs:
            return rules.result(reply.text, as_tensors=device is not None)
        return as_given(reply.text)

    def logits(self, input_ids: Any, attention_mask: Any = None) -> Any:
        """Every position's logits, as float32 `[batch, tokens, vocabulary]`."""
        ids = ids_of(input_ids)
        if ids.shape[1] > self.max_length:
            raise InputError(
                f"the text has {ids.shape[1]} tokens, which do not fit in max_length={self.max_length}"
            )
        with self._in_use():
            return like(input_ids)(self._session(len(ids)).score(ids, mask_of(attention_mask, ids)))

    def close(self) -> None:
        for ended in [] if is_forked() else self._calls.others():
            ended.wait()
        super().close()

    @contextmanager
    def _in_use(self) -> Iterator[None]:
        with self._executable.lifetime.in_use(), freeing_on_failure():
            yield

    @contextmanager
    def _steps(self, request: Request, reply: Reply) -> Iterator[Iterator[Array]]:
        """Each place's tokens. A call has the dense cache while it is alone, and then moves to the engine."""
        is_callback = any(x.user == threading.get_ident() for x in list(self._sessions.values()))
        if is_callback or not suits_engine(request):
            with self._decoding(request, reply) as dense:
                yield dense
            return

        def steps() -> Generator[Array, None, None]:
            for tokens in dense:
                yield tokens
                if self._engine_if_shared() is not None:
                    alone.close()
                    break
            if self._engine is not None:
                yield from continued(self._engine, request, reply)

        self._executable.lifetime.require()
        with self._calls.joined(), ExitStack() as alone:
            if self._engine_if_shared() is None:
                dense = alone.enter_context(self._decoding(request, reply))
            else:
                dense = iter(())
                self._assistant(request.settings.speculation.assistant, is_needed=False)  # only checks it
            with closing(steps()) as tokens:
                yield tokens

    def _engine_if_shared(self) -> Engine | None:
        """None for a call that is alone, and if the engine does not fit. Calls then take turns."""
        if not self._calls.others():
            return None
        if not self._has_tried_engine:
            with self._in_use():
                if not self._has_tried_engine:
                    with suppress(OutOfMemoryError, UnsupportedError):
                        self._engine = self._start_engine(
                            _SHARED_BATCH_SIZES, _SHARED_TEXTS * self.max_length
                        )
                    self._has_tried_engine = True
        return self._engine

    def _start_engine(self, batch_sizes: Sequence[int], cache_tokens: int | None) -> Engine:
        with self._in_use():
            return start_engine(self._executable, self._entry, self._trusted, batch_sizes, cache_tokens)

    @contextmanager
    def _decoding(self, request: Request, reply: Reply) -> Iterator[Iterator[Array]]:
        """On the dense cache. It holds the model, and its assistant if it uses one."""
        speculation, most = request.settings.speculation, self._most_drafted(request)
        assistant = self._assistant(speculation.assistant, is_needed=most > 0)
        with ExitStack() as held:
            # In one order, as another thread may use the same two models the other way round.
            for model in sorted({self, assistant or self}, key=id):
                held.enter_context(model._in_use())
            decoding = Decoding(self._session(len(request.ids)), request)
            held.enter_context(decoding.running())
            if request.settings.processors:
                steps = decoding.on_host(reply.choose)
            elif most and speculation.assistant is None:
                look_up = partial(looked_up, longest_match=speculation.longest_match)
                steps = decoding.on_gpu(_at_most(most, look_up))
            elif assistant is not None and assistant is not self and assistant._shapes.can_rewind(most):
                drafting = Decoding(assistant._session(1), request)
                held.enter_context(drafting.running())
                steps = decoding.on_gpu(_at_most(most, drafting.draft))
            else:
                steps = decoding.on_gpu()
            yield held.enter_context(closing(steps))  # or its memory could outlive the model's last trim

    def _most_drafted(self, request: Request) -> int:
        """Zero where speculation cannot apply."""
        most = min(request.settings.speculation.tokens, MOST_VERIFIED - 1, self._shapes.most_at_once - 1)
        is_plain = len(request.ids) == 1 and request.valid[0, -1] and not request.settings.processors
        return most if is_plain and self._shapes.can_rewind(most + 1) else 0

    def _assistant(self, given: Any, is_needed: bool) -> "Generating | None":
        """A model of transformers is compiled at its first use."""
        if given is None:
            return None
        uncompiled = getattr(sys.modules.get("transformers"), "PreTrainedModel", Generating)
        if not isinstance(given, (Generating, uncompiled)):
            kind = type(given).__name__
            raise InputError(f"assistant_model: got a {kind}, expected a CausalLM or a model of transformers")
        if not is_needed:
            return None
        assistant: Generating = given if isinstance(given, Generating) else self._compiled_assistant(given)
        if (theirs := assistant._shapes.vocabulary) != (ours := self._shapes.vocabulary):
            raise InputError(f"assistant_model: its vocabulary has {theirs} tokens, and this model's {ours}")
        return assistant

    def _compiled_assistant(self, model: Any) -> Any:
        with self._in_use():
            if model not in (compiled := self._session(1).assistants):
                context = getattr(model.config, "max_position_embeddings", None) or self.max_length
                causal_lm: Any = type(self)
                device = self._executable.device.info
                compiled[model] = causal_lm(model, min(context, self.max_length), device=device)
            return compiled[model]

    def _tokenizer(self, given: Any) -> Any:
        if given is None and self._loaded_tokenizer is None:
            try:
                self._loaded_tokenizer = tokenizing.tokenizer_of(self._about)
            except InputError as error:
                raise InputError("stop_strings: the model has no tokenizer; pass tokenizer=") from error
        return self._loaded_tokenizer if given is None else given

    def _compile_usual_steps(self) -> None:
        self._session(1).prefill()
        self._session(1).decoders(self._usual_sampler())

    def _usual_sampler(self) -> Sampler:
        defaults = self._about.generation
        return Sampler(bool(defaults.get("do_sample")), defaults.get("repetition_penalty", 1) != 1)

    def _session(self, batch: int) -> Session:
        """The session for a batch size. Each has a KV cache, so only that of 1 and the latest are kept."""
        if batch not in self._sessions:
            self._drop_dense_caches(kept={1})
            self._sessions[batch] = Session(self._executable, self._entry, batch, self._trusted)
        return self._sessions[batch]

    def _drop_dense_caches(self, kept: Collection[int] = ()) -> None:
        for batch in self._sessions.keys() - kept:
            self._sessions[batch].close()
            del self._sessions[batch]


def _at_most(most: int, drafter: Drafter) -> Drafter:
    return lambda text, room: drafter(text, min(room, most))
