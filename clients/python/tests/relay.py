"""A TCP relay whose connections can be cut while its server lives on."""

import socket
import socketserver
import threading
from contextlib import suppress
from urllib.parse import urlsplit


class Relay(socketserver.ThreadingTCPServer):
    def __init__(self, url):
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self._upstream = ("127.0.0.1", urlsplit(url).port)
        self._connections = []
        self._loses_answers = False
        threading.Thread(target=self.serve_forever, args=[0.02]).start()

    def finish_request(self, request, client_address):
        with socket.create_connection(self._upstream) as upstream:
            self._connections += [request, upstream]
            answers = threading.Thread(target=_copy, args=[upstream, request, lambda: self._loses_answers])
            answers.start()
            _copy(request, upstream)
            answers.join()

    def lose_answers(self):
        """Until the next `cut`, requests arrive and their answers do not."""
        self._loses_answers = True

    def cut(self):
        for connection in list(self._connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self._loses_answers = False

    def server_close(self):
        self.shutdown()
        self.cut()
        super().server_close()


def _copy(source, sink, is_lost=lambda: False):
    with suppress(OSError):
        while data := source.recv(65536):
            if not is_lost():
                sink.sendall(data)
