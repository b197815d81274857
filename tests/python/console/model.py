"""A stand-in for a model, which stops in the middle of each reply until the test lets it go on."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Replies(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if refusal := self.server.refusal:
            self.refuse(*refusal)
            return
        prompt = request["messages"][-1]["content"]
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        # A mesh that was killed or cancelled has hung up.
        with suppress(ConnectionError):
            self.send_chunk(choices=[{"delta": {"content": f"Looking at {prompt}"}}])
            self.server.may_finish.wait()
            if prompt == "a refund":
                call = {"index": 0, "id": "1", "function": {"name": "refund", "arguments": '{"amount": 49}'}}
                self.send_chunk(choices=[{"delta": {"tool_calls": [call]}}])
            self.send_chunk(choices=[{"delta": {"content": ", all fine."}, "finish_reason": "stop"}])
            if "unmetered" not in prompt:
                self.send_chunk(choices=[], usage={"prompt_tokens": 1000, "completion_tokens": 200})
            self.wfile.write(b"data: [DONE]\n\n")

    def refuse(self, status, message):
        self.send_response(status)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(json.dumps({"error": {"message": message}}).encode())

    def send_chunk(self, **chunk):
        self.wfile.write(f"data: {json.dumps(chunk)}\n\n".encode())

    def log_message(self, *_):
        pass


class Model(ThreadingHTTPServer):
    """It is `slow/model` in `config`. A reply takes 1,200 tokens and $0.012, unreported if the prompt says so.

    The prompt "a refund" makes it call `refund`.
    While `refusal` is a status and a message, every request gets those instead.
    """

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Replies)
        self.may_finish = threading.Event()
        self.refusal = None
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.config = {
            "providers": {"slow": {"api": "openai-chat", "base_url": self.url}},
            "prices": {"slow/model": {"input": 10, "output": 10}, "demo/script": {"input": 0, "output": 0}},
        }
        threading.Thread(target=self.serve_forever, args=(0.02,)).start()

    def __exit__(self, *_):
        self.may_finish.set()
        self.shutdown()
        self.server_close()
