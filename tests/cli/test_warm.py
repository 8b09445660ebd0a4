"""`lmcache-ascend warm` against a stand-in server. tests/engine/test_serve.py has the real one."""

import contextlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from lmcache_ascend.cli.main import main

CHAT = [{"role": "user", "content": "hi"}]
USUAL = {"model": "served", "max_tokens": 1}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.headers["Authorization"] != self.server.authorization:
            self.reply(401, {"error": "Unauthorized"})
        else:
            self.reply(200, {"data": [{"id": "served"}, {"id": "adapter"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert self.path == ("/v1/chat/completions" if "messages" in body else "/v1/completions")
        self.server.bodies.append(body)
        self.server.together.wait(60)
        if body.get("prompt") == "refused":
            self.reply(400, {"error": {"message": f"too long: {body}"}})
        else:
            self.reply(200, {"usage": {"prompt_tokens": len(body.get("prompt", "")) or 300}})

    def reply(self, code, body):
        with contextlib.suppress(ConnectionError):  # the client has timed out
            self.send_response(code)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.bodies, running.authorization, running.together = [], None, threading.Barrier(1)
        threading.Thread(target=running.serve_forever, args=[0.001]).start()
        yield running
        running.shutdown()


@pytest.fixture
def warm(server, tmp_path):
    def run(content, *flags, name="prompts"):
        file = tmp_path / name
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        url = f"127.0.0.1:{server.server_port}/v1/"
        return main(["warm", "--url", url, "--concurrency=1", str(file), *flags])

    return run


@pytest.mark.parametrize(
    ("content", "flags", "prompts"),
    [
        ("\ufeff你好 \r\n\r\n  \r\nb\u2028c\r\n", [], ["你好 ", "b\u2028c"]),
        ("[INST] a", [], ["[INST] a"]),
        ("a\r\n\r\nb\r\n", ["--format=whole"], ["a\n\nb\n"]),
        ('{"a": 1}', ["--format=lines"], ['{"a": 1}']),
        ('\ufeff\r\n{"prompt": "a"}\r\n\r\n"b"\r\n{"prompt": [1, 2]}', [], ["a", "b", [1, 2]]),
        ('[\n "a",\n {\n  "prompt": "b",\n  "messages": null\n }\n]', [], ["a", "b"]),
    ],
)
def test_each_form_of_file_gives_its_prompts(warm, server, content, flags, prompts):
    assert warm(content, *flags) == 0
    assert server.bodies == [USUAL | {"prompt": prompt} for prompt in prompts]


def test_a_batch_line_keeps_what_shapes_its_prompt_and_loses_what_shapes_its_answer(warm, server):
    kept = {"messages": CHAT, "tools": [{}], "model": "adapter", "cache_salt": "own"}
    answer = {"stream": True, "n": 4, "max_completion_tokens": 99, "prompt_logprobs": 1}
    line = {"custom_id": "1", "url": "/v1/chat/completions", "body": kept | answer}
    assert warm(json.dumps(line)) == 0
    assert server.bodies == [USUAL | kept]


def test_flags_win_over_a_line_and_add_to_its_transfer_params(warm, server):
    tag = {"lmcache.tag.a": "b"}
    line = {"prompt": "hi", "model": "gpt", "cache_salt": "own", "kv_transfer_params": tag}
    flags = "--model=m", "--salt=s", "--role=user", "--pin=12h", "--pin-id=docs"
    assert warm(json.dumps(line), *flags) == warm("hi", "--unpin") == 0
    params = tag | {"lmcache.pin": 12 * 3600, "lmcache.pin_id": "docs"}
    assert server.bodies == [
        USUAL | {"messages": CHAT, "model": "m", "cache_salt": "s", "kv_transfer_params": params},
        USUAL | {"prompt": "hi", "kv_transfer_params": {"lmcache.unpin": True}},
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p", '{"prompt": "a"}\n\n{"prompt": "b",}', "p, line 3: this is not JSON"),
        ("p.jsonl", "text", "p.jsonl, line 1: this is not JSON"),
        ("p", '{"prompt": "a"}\n{"text": "b"}', 'p, line 2: there is neither a "prompt"'),
        ("p", '["a", 7]', "p, line 1, item 2: there is neither"),
        ("p", '{"prompt": "a", "kv_transfer_params": 1}', "must be an object"),
        ("p", "a\n你好".encode("gbk"), "p, line 2: this is not UTF-8"),
        ("p", "a".encode("utf-16"), "p, line 1: this is not UTF-8"),
        ("p", "\ufeff\r\n", "p: there is no prompt"),
        ("p.csv", "id,prompt\n1,a", "p.csv: tables are not read"),
    ],
)
def test_a_bad_file_is_named_before_anything_is_sent(warm, server, capsys, name, content, message):
    assert warm(content, name=name) == 1
    assert message in capsys.readouterr().err and not server.bodies


@pytest.mark.parametrize(
    "flags",
    ["--pin=31d", "--pin=soon", "--pin-id=a", "--pin=1h --unpin", "--salt=", "--concurrency=0"],
)
def test_flags_that_cannot_work_are_refused(warm, server, flags):
    with pytest.raises(SystemExit, match="2"):
        warm("a", *flags.split())
    assert not server.bodies


def test_a_refused_prompt_fails_the_command_and_not_the_others(warm, capsys):
    assert warm(f"short\nrefused\n{'x' * 300}") == 1
    out, err = capsys.readouterr()
    assert "Sent 2 of 3 prompts, 305 tokens. 1 failed.\n1 had fewer than 256 tokens" in out
    assert "prompts, line 2: " in err and "400" in err and "too long" in err


@pytest.mark.parametrize("salt", ["secret", 'secret\\"租户'])
def test_a_refusal_that_quotes_the_request_does_not_show_its_salt(warm, capsys, salt):
    assert warm("refused", f"--salt={salt}") == 1
    err = capsys.readouterr().err
    assert "'cache_salt': '***'" in err and "secret" not in err


def test_requests_overlap(warm, server):
    server.together = threading.Barrier(3)
    assert warm("a\nb\nc", "--concurrency=3") == 0


@pytest.mark.slow
def test_a_slow_run_shows_its_progress_and_a_silent_server_times_out(warm, server, capsys):
    server.together = threading.Barrier(4)
    assert warm("a\nb\nc", "--timeout=1") == 1
    server.together.wait()
    err = capsys.readouterr().err
    assert "line 1: no answer in 1 s" in err and " of 3 prompts, 0 tokens" in err


def test_the_api_key_comes_from_a_flag_or_the_environment(warm, server, monkeypatch, capsys):
    server.authorization = "Bearer key"
    assert warm("a") == 1 and "VLLM_API_KEY" in capsys.readouterr().err
    assert warm("a", "--api-key=key") == 0
    monkeypatch.setenv("VLLM_API_KEY", "key")
    assert warm("a") == 0


def test_no_server_is_one_line_with_no_password(warm, capsys):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert warm("a\nb", f"--url=http://me:hunter2@127.0.0.1:{deaf.getsockname()[1]}") == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith("Connection refused") and "hunter2" not in line
