"""One vLLM replica, serving the ranks of one machine. Run as `python longthink_host.py LISTENER_FD RANKS ARGUMENTS`.

Messages are JSON objects, since the two ends may be different Pythons.

    in:  {"add": [request, ...]}   {"abort": [ticket, ...]}   {"load": {"file", "index"}}   {"sleep": true}
    out: {"ready": {"version", "max_length"}}   {"tokens": [[ticket, ids, logprobs, ended], ...]}
         {"done": true}, after `load` and `sleep`   {"error": text, "unsupported": bool}, before it exits
"""

# pyright: reportMissingImports=false, reportAttributeAccessIssue=false
import contextlib
import json
import re
import signal
import socket
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection, wait
from typing import Any

_UNSUPPORTED = re.compile(r"Model architectures? .*? not supported[^.]*|The Transformers .* not compatible with vLLM")
_STEPS_IN_FLIGHT = 4  # at most this many are scheduled ahead of their results


class Unsupported(Exception):
    pass


def start_engine(arguments: dict[str, Any]) -> Any:
    from vllm import EngineArgs, LLMEngine

    config = None
    try:
        config = EngineArgs(**arguments).create_engine_config()
        return LLMEngine.from_vllm_config(config, disable_log_stats=arguments["disable_log_stats"])
    except Exception as error:
        if config is None and (found := _UNSUPPORTED.search(str(error))):
            raise Unsupported(found[0]) from error
        if config is not None and config.model_config.using_transformers_backend():
            name = config.model_config.hf_config.architectures[0]
            raise Unsupported(f"It has no code for {name}, and its Transformers back end failed: {error}") from error
        raise


class Rank:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.outbox = ThreadPoolExecutor(1)  # a rank that is busy writing to us must not hold up the engine

    def send(self, **message: Any) -> None:
        self.outbox.submit(self.connection.send_bytes, json.dumps(message).encode())


class Host:
    def __init__(self, arguments: dict[str, Any]) -> None:
        self.engine = start_engine(arguments)
        self.waiting: dict[str, dict[str, Any]] = {}  # for the engine to change to their temperature
        self.running: set[str] = set()
        self.temperature = 1.0
        self.weights: dict[str, Any] | None = None
        self.asleep = self.stale = False
        self._check_temperature()

    def serve(self, ranks: list[Rank]) -> None:
        present = {rank.connection: number for number, rank in enumerate(ranks)}
        while present:
            for connection in wait(list(present), 0 if self.running or self.waiting else None):
                assert isinstance(connection, Connection)
                try:
                    message = json.loads(connection.recv_bytes())
                except (EOFError, OSError):
                    del present[connection]
                else:
                    self._obey(message, present[connection], ranks[present[connection]])
            self._admit()
            if self.running:
                for number, tokens in self._step().items():
                    ranks[number].send(tokens=tokens)

    def _obey(self, message: dict[str, Any], number: int, rank: Rank) -> None:
        if "add" in message:
            self.waiting |= {f"{number}:{request['ticket']}": request for request in message["add"]}
        elif "abort" in message:
            self._abort({f"{number}:{ticket}" for ticket in message["abort"]})
        else:
            self._fall_idle()
            if "load" in message:
                self.weights, self.stale = message["load"], True
                if not self.asleep:
                    self._load()
            elif not self.asleep:
                # Level 2 drops the weights instead of copying them to the host, which has the staged ones already.
                self.engine.sleep(level=2 if self.weights else 1)
                self.asleep, self.stale = True, self.weights is not None
            rank.send(done=True)

    def _admit(self) -> None:
        if not self.waiting:
            return
        if self.asleep:
            self.engine.wake_up(["weights"])
            if self.stale:
                self._load()
            self.engine.wake_up()
            self.asleep = False
        if not self.running:
            self._set_temperature(next(iter(self.waiting.values()))["temperature"] or 1.0)
        for name, request in list(self.waiting.items()):
            if (request["temperature"] or 1.0) == self.temperature:
                self._add(name, request["ids"], temperature=float(request["temperature"] > 0), **request["sampling"])
                self.running.add(name)
                del self.waiting[name]

    def _add(self, name: str, ids: list[int], logprobs: int = 0, **sampling: Any) -> None:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        parameters = SamplingParams(
            **sampling,
            ignore_eos=True,  # or the end tokens of `generation_config.json` would count as well
            detokenize=False,
            logprobs=logprobs,
            flat_logprobs=True,
            output_kind=RequestOutputKind.DELTA,
        )
        self.engine.add_request(name, {"type": "token", "prompt_token_ids": ids}, parameters)

    def _step(self) -> dict[int, list[Any]]:
        news: dict[int, list[Any]] = {}
        for output in self.engine.step():
            number, ticket = map(int, output.request_id.split(":"))
            ids = list(output.outputs[0].token_ids)
            logprobs = [found[id].logprob for id, found in zip(ids, output.outputs[0].logprobs or [], strict=True)]
            news.setdefault(number, []).append([ticket, ids, logprobs, output.finished])
            if output.finished:
                self.running.discard(output.request_id)
        return news

    def _abort(self, names: set[str]) -> None:
        self.engine.abort_request(list(names & self.running))
        self.running -= names
        self.waiting = {name: request for name, request in self.waiting.items() if name not in names}

    def _fall_idle(self) -> None:
        """Steps that were scheduled ahead still hold cache blocks, and still read the weights."""
        self._abort(self.running | set(self.waiting))
        for _ in range(0 if self.asleep else _STEPS_IN_FLIGHT):
            self.engine.step()

    def _load(self) -> None:
        self.engine.collective_rpc("longthink_load", kwargs=self.weights)
        if not self.engine.reset_prefix_cache():
            raise RuntimeError("The prefix cache could not be reset, and would serve the old weights' keys.")
        self.stale = False

    def _set_temperature(self, temperature: float) -> None:
        if temperature != self.temperature:
            self.engine.collective_rpc("longthink_set_temperature", args=(temperature,))
            self.temperature = temperature

    def _check_temperature(self) -> None:
        """Some models and options take logits by another way, and training would then be wrong without a sign."""
        spreads = []
        for temperature in (0.5, 1.0):
            self._set_temperature(temperature)
            self._add(f"check-{temperature}", [1], logprobs=20, temperature=0, max_tokens=1)
            while not (outputs := self.engine.step()):
                pass
            likeliest = [entry.logprob for entry in outputs[0].outputs[0].logprobs[0].values()]
            spreads.append(max(likeliest) - min(likeliest))
        if abs(spreads[0] - 2 * spreads[1]) > 0.25 * spreads[1]:
            raise RuntimeError("With this model and these options, log-probabilities do not follow the temperature.")


def main(listener_fd: int, count: int, arguments: dict[str, Any]) -> int:
    # A batch system signals every process of a job, and the trainer needs its engine until it has saved.
    signal.signal(signal.SIGTERM, lambda *_: None)
    with socket.socket(fileno=listener_fd) as listener:
        ranks = [Rank(Connection(listener.accept()[0].detach())) for _ in range(count)]
    with contextlib.ExitStack() as cleanup:
        try:
            from vllm import __version__

            host = Host(arguments)
            cleanup.callback(host.engine.engine_core.shutdown)
            for rank in ranks:
                rank.send(ready={"version": __version__, "max_length": host.engine.model_config.max_model_len})
            host.serve(ranks)
        except Exception as error:
            traceback.print_exc()
            unsupported = isinstance(error, Unsupported)
            reason = str(error) if unsupported else f"{type(error).__name__}: {error}"
            for rank in ranks:
                rank.send(error=reason.strip()[:1500], unsupported=unsupported)
                rank.outbox.shutdown()
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), int(sys.argv[2]), json.loads(sys.argv[3])))
