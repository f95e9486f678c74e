"""Records through a server that is already running. Only a drafter that runs here needs torch."""

import contextlib
import sys
from functools import partial
from pathlib import Path
from typing import Any

from simlab.core import chats
from simlab.core.errors import SimlabError, number_of, public
from simlab.core.files import PathLike, guarded, reserve
from simlab.core.limits import MAX_BATCH_SIZE, check_range
from simlab.core.notes import announce, as_notes, notify
from simlab.core.prompts import Prompt, Prompts
from simlab.core.tokens import PromptEncoder
from simlab.drafters.imported import Lengths
from simlab.drafters.methods import METHODS
from simlab.engines.llamacpp.build import ServerFlags
from simlab.engines.llamacpp.gguf import Gguf, is_gguf
from simlab.engines.llamacpp.models import Models, ServerTokenizer
from simlab.engines.remote.client import SERVED, is_url
from simlab.engines.remote.server import RemoteServer, ServerPrompt, connect, found
from simlab.engines.remote.tokenizer import RemoteTokenizer
from simlab.recording.journal import Journal, destination
from simlab.recording.plan import Item, origin_of
from simlab.recording.served_drafter import served_drafter
from simlab.recording.stages import ServerRecording, Work
from simlab.recording.workload import Workload, takes_workload
from simlab.traces import Trace, TraceLike
from simlab.traces.tree_shape import Trees

_MOST_FLIPPED, _SURE_TOKENS = 0.1, 200  # Arithmetic alone flips a smaller share than this, over this many tokens.


def uses_server(target: object, drafter: object) -> bool:
    return is_url(target) or is_url(drafter) or drafter == SERVED


class UrlRecording(ServerRecording):
    """A recording whose requests are in the ids of `tokenizer`."""

    def __init__(self, tokenizer: RemoteTokenizer, workload: Workload, depth: int, show: bool, in_flight: int) -> None:
        super().__init__(workload, depth, show)
        self.tokenizer, self.server, self._in_flight = tokenizer, tokenizer.server, in_flight
        self.versions[self.server.engine] = self.server.version

    def threads(self, server: RemoteServer) -> int:
        """More requests than llama-server has slots would push each other out of its cache."""
        return min(self._in_flight, server.slots or self._in_flight)

    def take_prompts(self, prompts: list[Prompt]) -> Work:
        """Make the items, and return the work of the stage "output"."""
        encoder, self.eos = self.encode(self.tokenizer, prompts), [*self.tokenizer.eos]
        has_text = any(not isinstance(prompt.content[0], int) for prompt in prompts)
        if has_text and self.workload.chat is None and not encoder.uses_template:
            text = f"'{self.server.name}' offers no chat template, so the prompts are sent as plain text."
            notify("no-chat-template", text, self.server.name, "info")
        self.server.client.silent_s += self.workload.budget  # A reply comes only when it is whole.
        if self.server.takes_ids:
            return self.completing(self.tokenizer)
        return partial(self._complete_text, encoder)

    def _complete_text(self, encoder: PromptEncoder, item: Item) -> dict[str, Any]:
        """Complete a prompt on a server that takes no ids, and that may give none."""
        server, budget, fields = self.server, self.workload.budget, self.workload.request_fields(item.id)
        prompt = item.source or Prompt(item.id, item.prompt)
        content: Any = prompt.content
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        sent: ServerPrompt
        if isinstance(content[0], int):
            sent = self.tokenizer.decode(content[len(self.tokenizer.encode("")) :])  # The server adds its own BOS.
        elif encoder.uses_template:
            sent, fields = messages, fields | encoder.header_fields()
        else:
            sent = "\n\n".join(message["content"] for message in messages)
        reply = server.complete(sent, budget, True, **fields)
        output, stopped = reply.tokens, reply.finish == "stop"
        if not output:
            if isinstance(sent, str):
                text = server.field(reply.fields, str, "choices", 0, "text")
            else:
                message = {"role": "assistant"} | server.field(reply.fields, dict, "choices", 0, "message")
                text = encoder.answer_text(prompt, [*chats.read_message(message, server.url)][-1])
            output = self.tokenizer.encode(text, add_special_tokens=False) + self.eos[:1] * stopped
            if not output:
                raise SimlabError(f"{server.url} wrote nothing for request '{item.id}'.")
            output, stopped = output[:budget], False
        result = self.output_fields(self.tokenizer, item, output, stopped) | {"retokenised": not reply.tokens}
        read = found(reply.fields, "usage", "prompt_tokens")
        return result | ({"server_prompt_tokens": read} if read and read != len(item.prompt) else {})

    def use_draft_server(self, drafter: RemoteTokenizer) -> Work:
        work, server = self.drafting(drafter), drafter.server
        self.tokenizer.check_same(drafter, drafter.name)
        self.check_room(server, self.depth if self.items[0].output else 0)
        self.header |= {"kind": "autoregressive", "drafter": drafter.name, "depth": self.depth}
        self.header |= {"draft_sampling": "greedy"}
        if server.vocab_size and self.server.vocab_size and server is not self.server:
            self.header |= {"target_vocab_size": self.server.vocab_size, "drafter_vocab_size": server.vocab_size}
        if server.engine == self.server.engine == "llamacpp":
            self.header |= {"rounds_as": "llamacpp"}
        return work

    def use_served(self, method: str | None) -> Work:
        if self.header.get("temperature"):
            raise SimlabError(
                "--drafter served needs greedy outputs, since the server must write them again. Leave out "
                "--temperature, or give a draft model's URL or name as --drafter."
            )
        drafter = served_drafter(self.server, method, self.depth, self.items[0].prompt)
        self.check_room(self.server, drafter.k + 1)
        self.header |= drafter.header_fields()
        tallies: list[tuple[int, int]] = []

        def record(item: Item) -> dict[str, Any]:
            fields = drafter.record(item)
            tallies.append((len(fields.get("flipped", ())), len(item.output)))
            flipped, tokens = map(sum, zip(*tallies))
            if flipped > _MOST_FLIPPED * max(tokens, _SURE_TOKENS):
                raise SimlabError(
                    f"{self.server.url} chose another token than the output's at {flipped / tokens:.0%} of the "
                    "positions, so these are not its greedy outputs. Give --prompts in place of --completions, or a "
                    "draft model's URL or name as --drafter."
                )
            return fields

        return record


def _needs_target(name: object) -> SimlabError:
    return SimlabError(
        f"'{name}' drafts from the target's states or tokenizer, which a server does not share. Start the server with "
        "it, and give --drafter served."
    )


def _local_drafter(name: Any, dtype: str, device: str) -> Any:
    """Return a Hugging Face drafter that can follow outputs without the target. Its weights are not loaded yet."""
    import simlab.recording.models  # noqa: F401 (This says what to install, if torch is missing.)
    from simlab.recording.inputs import can_replace_target
    from simlab.recording.models.model import as_model

    model = as_model(name, dtype, device)
    if not can_replace_target(model):
        raise _needs_target(model.name)
    return model


def _with_local_drafts(outputs: Trace, model: Any, folder: Path, **options: Any) -> Trace:
    from simlab.recording.recorder import record_thresholds

    path = folder / "drafts.parquet"
    [drafted] = record_thresholds(None, model, completions=outputs, out=path, draft_sampling="greedy", **options)
    theirs, ours = drafted.header.fields(), outputs.header.fields()
    header = {key: value for key, value in theirs.items() if key != "completions"}
    header |= {key: value for key, value in ours.items() if key not in ("kind", "token_text", "versions")}
    header["versions"] = ours["versions"] | theirs["versions"]
    trace = Trace.from_requests(header, drafted.requests(), outputs.source)
    path.unlink()
    return trace


def _say_plan(server: RemoteServer, drafter: Any, what: str, depth: int, in_flight: int, show: bool) -> None:
    """Say what will be sent, before any of the user's text is."""
    text = f"Sending {what} to {server.url} ({server.engine}, {server.name}), at most {in_flight} at a time."
    if drafter == SERVED:
        text += " It will write each output once more, and get up to one short request for each output token."
    elif isinstance(drafter, RemoteServer):
        text += f" {drafter.url} will get a request for up to {depth} tokens wherever its model is wrong."
    if show:
        print(text, file=sys.stderr, flush=True)
    else:
        notify("sending", text, server.url, "info")


@public
@guarded()
@takes_workload
def record_server(
    target: str | None,
    drafter: Any = None,
    prompts: Prompts | None = None,
    *,
    out: PathLike | None = None,
    completions: TraceLike | None = None,
    api_key_env: str | None = None,
    method: str | None = None,
    tokenizer: PathLike | None = None,
    depth: int = 32,
    batch_size: int = 8,
    shard: str | None = None,
    dtype: str = "auto",
    device: str = "auto",
    keep_top: int = 0,
    draft_logits: Any = None,
    signals: Any = None,
    trees: Trees = (),
    llamacpp: PathLike | None = None,
    server_flags: ServerFlags = (),
    progress: bool = False,
    **options: Any,
) -> Trace:
    """Record the model that runs at the URL `target`. With `out`, a stopped run resumes.

    `drafter` is a second server's URL, a model to run here, or "served" for the server's own, whose kind `method`
    names. At most `batch_size` requests are in flight. docs/servers.md describes the options.
    """
    check_range("--batch-size", batch_size, 1, MAX_BATCH_SIZE)
    workload = Workload(**options)
    is_local = not (drafter is None or drafter == SERVED or is_url(drafter) or is_gguf(drafter))
    if (prompts is None) == (completions is None) or (target is None and (completions is None or not is_url(drafter))):
        raise SimlabError("Give --target and --prompts, or else --completions, which holds its own prompts.")
    if target is not None and not is_url(target):
        raise SimlabError(
            "With this --drafter, --target is a server's URL, such as http://127.0.0.1:8000. For a target that runs "
            "here, record it alone, and then give that trace as --completions."
        )
    if method and drafter != SERVED:
        raise SimlabError("--method says which kind of drafter the server runs, so it goes with --drafter served.")
    if (keep_top or trees or draft_logits or signals or (dtype, device) != ("auto", "auto")) and not is_local:
        raise SimlabError(
            "--dtype, --device, --keep-top, --tree, --draft-logits and --signals go with a Hugging Face drafter that "
            "runs here."
        )
    if (llamacpp or server_flags) and not is_gguf(drafter):
        raise SimlabError("llama-server's options go with a --drafter that is a GGUF file.")
    if drafter == "mtp" or (is_gguf(drafter) and Gguf.read(drafter).head_method):
        raise _needs_target(drafter)
    method = method and METHODS.named(method).name
    parsed = [] if prompts is None else workload.read(prompts)
    model = _local_drafter(drafter, dtype, device) if is_local else None

    with destination(out) as (path, folder), contextlib.ExitStack() as held:
        reserve(path)
        servers = [connect(url, api_key_env, batch_size) for url in (target, drafter) if url and is_url(url)]
        for server in servers:
            held.enter_context(server.client)
        server, second = servers[0], servers[-1] if is_url(drafter) else None
        ids = RemoteTokenizer(server, tokenizer or (model.name if model and not server.takes_ids else None))
        recording = UrlRecording(ids, workload, depth, progress, batch_size)
        recording.header |= {"target": server.name, "server": server.engine} if target else {}
        what = f"{number_of(len(parsed), 'prompt')}, for up to {number_of(workload.budget, 'token')} each,"
        _say_plan(server, second or drafter, what if parsed else "the saved requests", depth, batch_size, progress)
        if completions is None:
            outputs = recording.take_prompts(parsed)
            recording.header |= origin_of(prompts or ())
            recording.check_room(server)
        else:
            outputs = recording.take_completions(ids, completions)
        recording.keep_shard(shard)

        drafts = None
        if is_gguf(drafter):
            files = Models(drafter, None, llamacpp, server_flags)
            started = ServerTokenizer(held.enter_context(files.serve()), files.target)
            second, drafts = started.server, recording.use_draft_server(started)
        elif second:
            drafts = recording.use_draft_server(RemoteTokenizer(second, tokenizer))
        elif drafter == SERVED:
            drafts = recording.use_served(method)
        elif model:
            ids.check_same(model.tokenizer, model.name)
        settings = recording.header | {"chat": workload.chat, "local_drafter": model and model.name}
        journal = held.enter_context(Journal(folder, settings))
        try:
            recording.run(journal, "output", outputs, recording.threads(server))
            if drafts:
                recording.run(journal, "drafts", drafts, recording.threads(second or server))
        except SimlabError as error:
            if out is not None and any(journal.has("output", item) for item in recording.items):
                error.args = (f"{error} What is finished is kept, and the same command goes on from there.",)
            raise
        trace = recording.trace(journal, path.name if out is None else str(path))
        if model:
            local = {"depth": depth, "batch_size": batch_size, "keep_top": keep_top, "trees": trees}
            local |= {"draft_logits": draft_logits, "signals": signals}
            trace = _with_local_drafts(trace, model, folder, progress=progress, **local)
        _report(trace, server)
        if out is not None:
            trace.save(path, keep_old=True)
        journal.discard()
    return trace


def _report(trace: Trace, server: RemoteServer) -> None:
    """Pass on what the user should know of the finished trace."""
    if not server.takes_ids and (differing := sum("server_prompt_tokens" in one for one in trace.requests())):
        text = (
            f"{server.url} counted other lengths than --tokenizer for {differing} of {len(trace)} prompts, so its chat "
            "template or its tokenizer is not the same."
        )
        notify("other-template", text, server.url)
    if trace.header.get("served_k"):
        announce(as_notes(Lengths(trace.header, {}).caveats([]), "drafter", SERVED))
