"""The servers that the console is tried on. All are on loopback."""

import http.client
import json
import subprocess
from pathlib import Path

import pulsar
from servers import HOST, Failure, Processes, eventually, free_ports, wait_for

SMALL = ["--set=storage.segment_bytes=4MiB", "--set=storage.reserve_bytes=8MiB"]
PASSWORD = "pässwörd: 1"


class Deployment(Processes):
    """`http` has each node's address, and `token` what the tests' own requests show."""

    def __init__(self, binary, directory):
        super().__init__(Path(directory))
        self.binary, self.commands, self.children = Path(binary).resolve(), {}, {}
        self.http, self.url, self.token = [], None, None

    def launch(self, name, *words):
        self.commands.setdefault(name, [self.binary, *words, f"--bind={HOST}"])
        self.children[name] = self.start(name, *self.commands[name])

    def kill(self, name):
        self.children[name].kill()
        self.children[name].wait()

    def standalone(self, *flags):
        port, http_port = free_ports(2)
        self.url, self.http = f"pulsar://{HOST}:{port}", [f"{HOST}:{http_port}"]
        own = [f"--port={port}", f"--http-port={http_port}", f"--data-dir={self.directory}/data"]
        self.launch("standalone", "standalone", "--shards=2", *own, *SMALL, *flags)
        wait_for(self.http[0], "/status.html")
        return self

    def cluster(self, *flags, shards=1, own=lambda index: []):
        ports = free_ports(9)
        self.url = f"pulsar://{HOST}:{ports[0]}"
        self.http = [f"{HOST}:{port}" for port in ports[3:6]]
        self.peers = [f"{HOST}:{port}" for port in ports[6:]]
        self.common = [f"--metadata=coord://{','.join(self.peers)}", "--cluster-name=demo", *flags]
        for index in range(3):
            self.launch(
                f"node{index}",
                "node",
                "--roles=broker,bookie,coord",
                f"--data-dir={self.directory}/node{index}",
                f"--port={ports[index]}",
                f"--http-port={ports[3 + index]}",
                f"--peer-port={ports[6 + index]}",
                f"--rack=rack-{index + 1}",
                f"--shards={shards}",
                *SMALL,
                *self.common,
                *own(index),
            )
        self.wait_until_whole()
        return self

    def wait_until_whole(self):
        def problems():
            nodes = range(len(self.http))
            bookies = [self.call("GET", "/geminga/v1/bookies", node=n)["bookies"] for n in nodes]
            brokers = [self.call("GET", "/admin/v2/brokers", node=n) for n in nodes]
            writable = [[it for it in each if it["state"] == "writable"] for each in bookies]
            return [str(each) for each in writable + brokers if len(each) < 3]

        for address in self.http:
            wait_for(address, "/status.html")
        eventually(problems)

    def spare_bookie(self):
        http_port, peer_port = free_ports(2)
        own = [f"--http-port={http_port}", f"--peer-port={peer_port}", "--shards=1", *SMALL]
        own += [f"--data-dir={self.directory}/spare"]
        self.launch("spare", "node", "--roles=bookie", *self.common, *own)
        wait_for(f"{HOST}:{http_port}", "/status.html")
        return f"{HOST}:{http_port}"

    def proxy(self, *flags):
        port, http_port = free_ports(2)
        own = [f"--port={port}", f"--http-port={http_port}", "--shards=1"]
        self.launch("proxy", "node", "--roles=proxy", *self.common, *own, *flags)
        wait_for(f"{HOST}:{http_port}", "/status.html")
        return f"{HOST}:{http_port}"

    def secured_cluster(self):
        """It takes tokens, the password of `ada` and certificates. `root` is its superuser."""
        self.run("openssl", "rand", "-out", "secret", "32")
        users = f"ada:{self.run('openssl', 'passwd', '-apr1', PASSWORD)}\n"
        (self.directory / "users").write_text(users)
        for name, issuer in [("nodes", None), ("node", "nodes"), ("people", None)]:
            self.certify(name, issuer)
        self.certify("server", "people")
        self.certify("carol", "people")
        files = {
            "auth.token_secret_file": "secret",
            "auth.htpasswd_file": "users",
            "peer.ca_file": "nodes.pem",
            "peer.cert_file": "node.pem",
            "peer.key_file": "node.key",
            "tls.client_ca_file": "people.pem",
            "tls.cert_file": "server.pem",
            "tls.key_file": "server.key",
        }
        flags = [f"--set={key}={self.directory / file}" for key, file in files.items()]
        flags += ["--set=peer.transport=tls", "--set=auth.certificates=true"]
        flags += ["--set=auth.superuser_roles=root", "--set=auth.metrics_roles=watcher"]
        self.token, self.https = self.token_of("root"), []
        return self.cluster(*flags, own=lambda _: self.tls_ports())

    def tls_ports(self):
        (port,) = free_ports(1)
        self.https.append(f"{HOST}:{port}")
        return ["--set=tls.port=0", f"--set=tls.http_port={port}"]

    def run(self, *command):
        done = subprocess.run(
            command, check=False, cwd=self.directory, capture_output=True, text=True
        )
        if done.returncode != 0:
            raise Failure(f"{command} failed: {done.stderr}")
        return done.stdout.strip()

    def certify(self, name, issuer):
        words = "openssl req -x509 -days 2 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256"
        words += f" -subj /CN={name} -keyout {name}.key -out {name}.pem"
        if issuer:
            words += f" -CA {issuer}.pem -CAkey {issuer}.key -addext basicConstraints=CA:FALSE"
            words += f" -addext subjectAltName=IP:{HOST}"
        self.run(*words.split())

    def token_of(self, role, *flags):
        return self.run(
            self.binary, "token", "create", "--secret-key=secret", f"--subject={role}", *flags
        )

    def request(self, method, path, body=None, node=0, headers=None):
        """The status and the JSON."""
        sent = {"X-Geminga-Forward": "true"}
        if self.token:
            sent["Authorization"] = f"Bearer {self.token}"
        connection = http.client.HTTPConnection(self.http[node], timeout=60)
        try:
            data = None if body is None else json.dumps(body)
            connection.request(method, path, data, sent | (headers or {}))
            answer = connection.getresponse()
            text = answer.read()
            is_json = answer.headers.get_content_type() == "application/json"
            return answer.status, json.loads(text) if is_json else None
        finally:
            connection.close()

    def call(self, method, path, body=None, node=0):
        status, answer = self.request(method, path, body, node)
        if status >= 300:
            raise Failure(f"{method} {path} got {status}: {answer}")
        return answer

    def namespace(self, name, **policies):
        """Its tenant too. Consumed messages are kept, so that they can be looked at."""
        self.request("PUT", f"/admin/v2/tenants/{name.split('/')[0]}", {})
        kept = {"retention_policies": {"retentionTimeInMinutes": 60, "retentionSizeInMB": -1}}
        self.call("PUT", f"/admin/v2/namespaces/{name}", kept | policies)

    def client(self):
        client = pulsar.Client(
            self.url,
            authentication=self.token and pulsar.AuthenticationToken(self.token),
            logger=pulsar.ConsoleLogger(pulsar.LoggerLevel.Error),
        )
        self.callback(client.close)
        return client
