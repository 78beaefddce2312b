"""An SFTP server on loopback, which can cut its connections."""

import contextlib
import os
import socket
import socketserver
import threading

import paramiko

PASSWORD = "dummy-password"


class SftpServer(socketserver.ThreadingTCPServer):
    """Serves a folder. `cuts` lists bytes of a file at which a read loses its connection, once."""

    daemon_threads = True

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.folder, self.cuts, self.sockets, self.fails_listing = folder, [], [], set()
        self.host_key = paramiko.ECDSAKey.generate()
        self.url = f"sftp://user@127.0.0.1:{self.server_address[1]}"
        self.options = {"password": PASSWORD, "allow_agent": False, "look_for_keys": False}
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def hang_up(self):
        for connection in self.sockets:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def __exit__(self, *args):
        self.shutdown()
        self.hang_up()
        self.server_close()


class _Connection(socketserver.BaseRequestHandler, paramiko.ServerInterface):
    def handle(self):
        self.server.sockets.append(self.request)
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with paramiko.Transport(self.request) as transport:
            transport.add_server_key(self.server.host_key)
            transport.set_subsystem_handler("sftp", paramiko.SFTPServer, _Folder)
            transport.start_server(server=self)
            transport.join()

    def check_auth_password(self, username, password):
        return paramiko.AUTH_SUCCESSFUL if password == PASSWORD else paramiko.AUTH_FAILED

    def check_channel_request(self, kind, channel):
        return paramiko.OPEN_SUCCEEDED


class _Folder(paramiko.SFTPServerInterface):
    def __init__(self, connection):
        self._server = connection.server

    def _local(self, path):
        return self._server.folder / path.lstrip("/")

    def stat(self, path):
        if not self._local(path).exists():
            return paramiko.SFTP_NO_SUCH_FILE
        return paramiko.SFTPAttributes.from_stat(self._local(path).stat(), os.path.basename(path))

    def list_folder(self, path):
        if (path := path.rstrip("/")) in self._server.fails_listing:
            self._server.fails_listing.remove(path)
            self._server.hang_up()
        return [self.stat(f"{path}/{name}") for name in os.listdir(self._local(path))]

    def open(self, path, flags, attributes):
        if "private" in path:
            return paramiko.SFTP_PERMISSION_DENIED
        return _File(self._server, self._local(path).read_bytes())


class _File(paramiko.SFTPHandle):
    def __init__(self, server, data):
        super().__init__()
        self._server, self._data = server, data

    def read(self, offset, length):
        if self._server.cuts and offset + length > self._server.cuts[0]:
            self._server.cuts.pop(0)
            self._server.hang_up()
        return self._data[offset : offset + length]
