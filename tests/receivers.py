"""Alert receivers on loopback: a Mosquitto broker and an HTTP server."""

import getpass
import json
import shutil
import socket
import ssl
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from paho.mqtt.client import CallbackAPIVersion, Client

from tests.harness import TIMEOUT_S, find_free_port, require_tool, wait_until

USER = "chipnode"
PASSWORD = "s3cret/p@ss"


def make_certificate(directory):
    """Write a self-signed certificate for 127.0.0.1 and its key to `directory`, and return both paths."""
    certificate = directory / "certificate.pem"
    key = directory / "key.pem"
    request_args = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test -days 2"
    extension_args = ["-addext", "subjectAltName=IP:127.0.0.1"]
    openssl = require_tool(shutil.which("openssl"), "openssl")
    subprocess.run([openssl, *request_args.split(), *extension_args, "-out", certificate, "-keyout", key], check=True)
    return certificate, key


class MqttBroker:
    """Mosquitto, with a plain and a TLS port. `USER` may use only the topics under `topic_roots`.

    `settings` has extra configuration lines, and `certificate` the paths of a certificate and its key.
    """

    def __init__(self, directory, settings="", topic_roots=("chipnode", "homeassistant"), certificate=None):
        self.port = find_free_port()
        self.tls_port = find_free_port()
        self.url = f"mqtt://{USER}@127.0.0.1:{self.port}"
        self.certificate, key = certificate or make_certificate(directory)
        self._executable = require_tool(shutil.which("mosquitto") or shutil.which("/usr/sbin/mosquitto"), "mosquitto")
        self._config_path = directory / "mosquitto.conf"
        subprocess.run(["mosquitto_passwd", "-c", "-b", directory / "passwords", USER, PASSWORD], check=True)
        (directory / "acl").write_text(f"user {USER}\n" + "".join(f"topic {root}/#\n" for root in topic_roots))
        self._config_path.write_text(
            f"user {getpass.getuser()}\npassword_file {directory}/passwords\nacl_file {directory}/acl\n"
            f"persistence true\npersistence_location {directory}/\n"
            f"listener {self.port} 127.0.0.1\n{settings}\n"
            f"listener {self.tls_port} 127.0.0.1\ncertfile {self.certificate}\nkeyfile {key}\n"
        )

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        self._process = subprocess.Popen([self._executable, "-c", self._config_path], stderr=subprocess.DEVNULL)
        wait_until(self._is_listening, "Mosquitto")

    def stop(self):
        self._process.terminate()
        self._process.wait()

    @contextmanager
    def subscribe(self):
        """Yield a list to which each received `(topic, payload)` is appended. The session survives a broker restart."""
        messages = []
        subscribed = threading.Event()
        client = Client(CallbackAPIVersion.VERSION2, f"listener-{id(messages)}", clean_session=False)
        client.username_pw_set(USER, PASSWORD)
        client.on_message = lambda _client, _data, message: messages.append((message.topic, message.payload))
        client.on_subscribe = lambda *_: subscribed.set()
        client.connect("127.0.0.1", self.port)
        client.subscribe("#", qos=1)
        client.loop_start()
        try:
            assert subscribed.wait(TIMEOUT_S)
            yield messages
        finally:
            client.disconnect()
            client.loop_stop()

    def _is_listening(self):
        assert self._process.poll() is None, "Mosquitto did not start"
        with socket.socket() as probe_socket:
            return probe_socket.connect_ex(("127.0.0.1", self.tls_port)) == 0


def decode_payloads(messages, topic):
    """Decode the JSON payloads of the `messages` whose topic starts with `topic`."""
    return [json.loads(payload) for message_topic, payload in list(messages) if message_topic.startswith(topic)]


class WebhookServer(ThreadingHTTPServer):
    """Responds to each POST with `status`, a code or a function of the event, once `response_gate` is set."""

    def __init__(self, certificate=None, status=200):
        super().__init__(("127.0.0.1", 0), _WebhookHandler)
        self.status = status
        self.response_headers = {"Location": "/elsewhere"}
        self.response_gate = threading.Event()
        self.response_gate.set()
        self.requests = []
        """The path and headers of every request."""
        self.events = []
        """The events that received a success status."""
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.url = f"http{'s' * bool(certificate)}://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, request, client_address):
        """Ignore the broken pipe that a killed client causes."""

    def __exit__(self, *_):
        self.response_gate.set()
        self.shutdown()
        self.server_close()


class _WebhookHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        event = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server = self.server
        server.requests.append((self.path, self.headers))
        server.response_gate.wait()
        status = server.status(event) if callable(server.status) else server.status
        if status < 300:
            server.events.append(event)
        self.send_response(status)
        for name, value in server.response_headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass
