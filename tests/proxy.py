"""An address in front of a loopback server, which can lead elsewhere or go silent."""

import re
import selectors
import socket
import threading
from contextlib import suppress


class Proxy:
    def __init__(self, port):
        self.target = port  # where new connections lead
        self._server = socket.create_server(("127.0.0.1", 0))
        self.port = self._server.getsockname()[1]
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        self.most = 0  # the most connections that were open at once
        self._peers = {}
        self._silent = set()
        self._open = True
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._open = False
        self._thread.join()
        for each in (self._server, *self._peers):
            each.close()

    @property
    def connections(self):
        return len(self._peers) // 2

    def silence(self):
        """Drop all that the open connections carry from now on. New ones work."""
        self._silent = set(self._peers.copy())

    def _run(self):
        with selectors.DefaultSelector() as selector:
            selector.register(self._server, selectors.EVENT_READ)
            while self._open:
                for key, _ in selector.select(0.02):
                    if key.fileobj is self._server:
                        self._accept(selector)
                    elif key.fileobj in self._peers:
                        self._forward(selector, key.fileobj)

    def _accept(self, selector):
        client = self._server.accept()[0]
        try:
            server = socket.create_connection(("127.0.0.1", self.target))
        except OSError:
            client.close()
            return
        self._peers |= {client: server, server: client}
        self.most = max(self.most, self.connections)
        for each in (client, server):
            each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            selector.register(each, selectors.EVENT_READ)

    def _rewrite(self, data):
        return data

    def _forward(self, selector, source):
        with suppress(OSError):
            if data := source.recv(1 << 16):
                if source not in self._silent:
                    self._peers[source].sendall(self._rewrite(data))
                return
        if source in self._silent:  # not even the end of it gets through
            selector.unregister(source)
            return
        for each in (source, self._peers[source]):
            selector.unregister(each)
            del self._peers[each]
            each.close()


class DisguisingProxy(Proxy):
    """Gives each client a made-up process id for its server, as Neon's proxy does."""

    def _rewrite(self, data):
        return re.sub(rb"(?s)(K\0\0\0\x0c)....(....Z)", rb"\1fake\2", data)
