"""A toy language model, and a loopback server that speaks for it as vLLM or SGLang does.

Run as a script, it is a server to launch: `engine_toy.py DIALECT [QUIRK...] --host HOST --port PORT`.
"""

import contextlib
import json
import math
import os
import random
import subprocess
import sys
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

VOCABULARY = 128
PROMPTS = ["Once upon a", "The tide goes out", "x"]


def logprobs(context, quirks=(), decoding=False):
    """Its faults are in decode alone, where a check that sends only prefills would miss them."""
    draw = random.Random(repr(list(context)))
    logits = [draw.gauss(0, 3) for _ in range(VOCABULARY)]
    if decoding and "drift" in quirks:
        logits = [1.2 * logit for logit in logits]
    if decoding and "stale" in quirks:
        logits = logits[1:] + logits[:1]
    if decoding and "jitter" in quirks:
        logits = [logit + draw.gauss(0, 0.05) for logit in logits]
    if "rounds" in quirks:
        logits = [round(logit, 4) for logit in logits]
    total = math.log(sum(map(math.exp, logits)))
    return [logit - total for logit in logits]


def generate(prompt, steps, top_k, quirks=(), choose=lambda emitted, values: values.index(max(values))):
    """Each step's token, and its top K and that token by id."""
    tokens, tops = [], []
    for _ in range(steps):
        values = logprobs([*prompt, *tokens], quirks, decoding=bool(tokens))
        best = sorted(range(VOCABULARY), key=lambda token: -values[token])[:top_k]
        tokens.append(choose(tokens, values))
        tops.append({token: values[token] for token in (tokens[-1], *best)})
    return tokens, tops


def _is_drawn(body):
    return any(map(body.get, ("temperature", "logit_bias", "frequency_penalty", "presence_penalty")))


def _draw(body, quirks, emitted, values):
    if "ignores-penalties" not in quirks:
        values = [
            values[token]
            + body.get("logit_bias", {}).get(str(token), 0)
            - body.get("frequency_penalty", 0) * emitted.count(token)
            - body.get("presence_penalty", 0) * (token in emitted)
            for token in range(VOCABULARY)
        ]
    best = sorted(range(VOCABULARY), key=lambda token: -values[token])
    if not body["temperature"]:
        return best[0]
    dice = random.Random(f"{body['seed']} {len(emitted)}") if "seed" in body else random
    best = best[: body["top_k"]] if body["top_k"] > 0 else best
    temperature = 1 if "ignores-temperature" in quirks else body["temperature"]
    return dice.choices(best, [math.exp(values[token] / temperature) for token in best])[0]


class Toy(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, dialect, *quirks, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.dialect, self.quirks = dialect, quirks
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.card = {"id": "toy", "root": "toy", "owned_by": dialect, "max_model_len": 96}
        self.requests = []  # (path, headers, body) of each generation
        self.failures = []  # (status, body) to answer first
        self.gate = None  # a barrier that generations must pass together
        self.released = threading.Event()

    def handle_error(self, request, client_address):
        """A client that has given up is no news."""

    def answer(self, path, headers, body):
        if path in ("/v1/completions", "/generate"):
            self.requests.append((path, headers, body))
            return self._generation(body)
        if path == "/health":
            return (503, {"error": {"message": "Loading model"}}) if "loading" in self.quirks else (200, "")
        if path == "/v1/models":
            return 200, {"data": [self.card]}
        if path == "/tokenize":
            shift = "other-tokenizer" in self.quirks
            return 200, {"tokens": [(byte + shift) % VOCABULARY for byte in body["prompt"].encode()]}
        if path == "/detokenize":
            return 200, {"text" if self.dialect == "sglang" else "prompt": "".join(map(chr, body["tokens"]))}
        if path == "/metrics" and "no-metrics" not in self.quirks:
            return 200, self._metrics()
        if path == "/server_info" and self.dialect == "sglang":
            algorithm = "NGRAM" if "speculates" in self.quirks else None
            return 200, {"version": "0.0", "speculative_algorithm": algorithm, "max_req_input_len": 90}
        return 404, {"detail": "Not Found"}

    def _metrics(self):
        done = len(self.requests)
        if self.dialect == "sglang":
            replayed = done * ("graphs" in self.quirks)
            counts = {"decode_cuda_graph": 500 + replayed, "decode_none": done - replayed}
            name = "sglang:cuda_graph_passes_total"
            return "".join(f'{name}{{mode="{mode}",tp_rank="0"}} {n:.1f}\n' for mode, n in counts.items())
        drafted = 3 * done * ("no-drafts" not in self.quirks)
        counters = f'vllm:spec_decode_num_draft_tokens_total{{engine="0"}} {drafted:.1f}\n'
        return counters if "speculates" in self.quirks else ""

    def _generation(self, body):
        if self.failures:
            return self.failures.pop(0)
        if self.gate:
            self.gate.wait(60)
        if "hangs" in self.quirks:
            self.released.wait()
        if "dies" in self.quirks:
            print("fatal: the toy is out of memory", flush=True)
            os._exit(7)
        vllm = self.dialect != "sglang"
        prompt = body["prompt" if vllm else "input_ids"]
        steps = body["max_tokens"] if vllm else body["sampling_params"]["max_new_tokens"]
        top_k = 5 if "capped" in self.quirks else body["logprobs" if vllm else "top_logprobs_num"]
        how = {"choose": partial(_draw, body, self.quirks)} if vllm and _is_drawn(body) else {}
        tokens, tops = generate(prompt, steps - ("ends-early" in self.quirks), top_k, self.quirks, **how)
        if "false-values" in self.quirks:
            tops[1:] = [{token: 0.0} for token in tokens[1:]]
        if vllm:
            return 200, self._as_vllm(tokens, tops)
        answer = self._as_sglang(prompt, tokens, tops)
        if "logprob_start_len" in body:
            ends = range(body["logprob_start_len"] + 1, len(prompt))
            scores = [
                generate(prompt[: end - ("scores-late" in self.quirks)], 1, top_k)[1][0] for end in ends
            ]
            answer["meta_info"]["input_top_logprobs"] = [
                None,
                *([[v, t, None] for t, v in top.items()] for top in scores),
            ]
        return 200, answer

    def _as_vllm(self, tokens, tops):
        listed = {
            "tokens": [f"token_id:{token}" for token in tokens],
            "top_logprobs": [{f"token_id:{token}": value for token, value in top.items()} for top in tops],
        }
        finish = "stop" if "ends-early" in self.quirks else "length"
        return {"choices": [{"logprobs": listed, "token_ids": tokens, "finish_reason": finish}]}

    def _as_sglang(self, prompt, tokens, tops):
        """The shapes of SGLang's tokenizer manager: [logprob, id, text], with null for a NaN."""
        if "nan" in self.quirks:
            tops[-1] = dict.fromkeys(tops[-1])
        kept = 1 if "too-few" in self.quirks else len(tokens)
        meta = {
            "finish_reason": {"type": "length", "length": len(tokens)},
            "completion_tokens": len(tokens),
            "output_token_logprobs": [[top[t], t, None] for t, top in zip(tokens, tops, strict=True)][:kept],
            "output_top_logprobs": [[[v, t, None] for t, v in top.items()] for top in tops][:kept],
        }
        if "speculates" in self.quirks:
            meta["spec_verify_ct"] = 0 if "no-drafts" in self.quirks else 2
        before = prompt[-5:] if "echoes-prompt" in self.quirks else []
        return {"text": "", "output_ids": before + tokens, "meta_info": meta}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        size = int(self.headers.get("Content-Length", 0))
        body = json.loads(self.rfile.read(size)) if size else None
        status, answer = self.server.answer(self.path, dict(self.headers), body)
        data = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        if status == 307:
            self.send_header("Location", f"{self.server.url}/v1/completions")
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_GET

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(server):
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.released.set()
        server.shutdown()
        server.server_close()


def launch_words(dialect, *quirks):
    return [sys.executable, "-S", __file__, dialect, *quirks]


if __name__ == "__main__":
    dialect, *quirks, _, host, _, port = sys.argv[1:]
    assert host == "127.0.0.1"
    child = subprocess.Popen(["sleep", "600"])
    seen = {name: value for name, value in os.environ.items() if name.startswith("TOY_")}
    print(json.dumps({"pids": [os.getpid(), child.pid], "env": seen}), flush=True)
    if "exits" in quirks:
        sys.exit("error: no such model")
    Toy(dialect, *quirks, port=int(port)).serve_forever()
