"""A rendered pod, run in namespaces as a kubelet would have it run, but without control groups."""

import http.client
import json
import math
import os
import re
import signal
import socket
import ssl
import subprocess
import tempfile
import time

from chart import ROOT
from seccomp import write_filter
from support import Failure, run

DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text().rpartition("\nFROM ")[2]


def of_image(instruction):
    return re.search(rf"^{instruction} (.*)", DOCKERFILE, re.MULTILINE)[1]


def make_volume(directory, group):
    """As a new ext4 volume is, after the kubelet has applied fsGroup."""
    (directory / "lost+found").mkdir(mode=0o700, parents=True)
    os.chown(directory, 0, group)
    directory.chmod(0o2775)


def project(directory, volume, secrets, group):
    """Writes a volume of Secrets, or renews it by swapping the link that all its files go through."""
    version = directory / f"..{time.monotonic_ns()}"
    version.mkdir(parents=True)
    for secret in (it["secret"] for it in volume["sources"]):
        for item in secret["items"]:
            file, link = version / item["path"], directory / item["path"]
            file.write_bytes((secrets / secret["name"] / item["key"]).read_bytes())
            os.chown(file, 0, group)
            file.chmod(volume["defaultMode"])
            if not link.is_symlink():
                link.symlink_to(f"..data/{item['path']}")
    (directory / "..data_tmp").symlink_to(version.name)
    (directory / "..data_tmp").rename(directory / "..data")


class Pod:
    def __init__(self, name, workload, host, site):
        """`site` is a directory with `hosts` and `secrets`, where volumes and logs go too."""
        self.name, self.workload, self.host, self._site = name, workload, host, site
        template = workload["spec"]["template"]
        self.labels = template["metadata"]["labels"]
        self._spec, (self._container,) = template["spec"], template["spec"]["containers"]
        self.ports = {it["name"]: it["containerPort"] for it in self._container["ports"]}
        self._group = self._spec["securityContext"]["fsGroup"]
        self._bundle = site / host.name
        self.log = site / f"{name}.log"
        self.is_ready, self._has_started = False, "startupProbe" not in self._container
        self.deleted_at, self._is_signalled = None, False
        self.project_secrets()
        self.started_at = time.monotonic()
        with self.log.open("ab") as log:
            command = json.loads(of_image("ENTRYPOINT")) + self._container["args"]
            self._process = self._start(command, stdout=log, stderr=log)

    def _variables(self):
        cpu = str(self._container["resources"]["requests"]["cpu"])
        sources = {
            "metadata.name": self.name,
            "spec.nodeName": f"machine-of-{self.name}",
            "metadata.labels['topology.kubernetes.io/zone']": f"zone-{self.name[-1]}",
            "requests.cpu": str(math.ceil(int(cpu[:-1]) / 1000 if "m" in cpu else float(cpu))),
        }
        found = dict([of_image("ENV").split("=")], PATH="/usr/local/bin:/usr/bin:/usr/sbin")
        for variable in self._container["env"]:
            if source := variable.get("valueFrom"):
                key = source.get("fieldRef", {}).get("fieldPath")
                value = sources[key or source["resourceFieldRef"]["resource"]]
            else:
                expand = r"\$\$|\$\((\w+)\)"
                value = re.sub(expand, lambda it: found[it[1]] if it[1] else "$", variable["value"])
            found[variable["name"]] = value
        return found

    def claims(self):
        names = (
            it["metadata"]["name"] for it in self.workload["spec"].get("volumeClaimTemplates", [])
        )
        return {name: self._site / f"{name}-{self.name}" for name in names}

    def project_secrets(self):
        for volume in (it for it in self._spec["volumes"] if "projected" in it):
            directory = self._bundle / volume["name"]
            project(directory, volume["projected"], self._site / "secrets", self._group)

    def _mounts(self):
        volumes = {it["name"]: self._bundle / it["name"] for it in self._spec["volumes"]}
        volumes |= self.claims()
        for directory in (it for it in volumes.values() if not it.exists()):
            make_volume(directory, self._group)
        workdir = of_image("WORKDIR")
        words = ["--proc", "/proc", "--dev", "/dev", "--ro-bind", "/sys", "/sys"]
        for directory in ("/etc/geminga", "/var/lib", "/usr/local/bin", workdir):
            words += ["--perms", "0755", "--dir", directory]
        for path in ("/usr/bin/setpriv", "/usr/lib", "/usr/lib64", "/lib", "/lib64"):
            words += ["--ro-bind-try", path, path]
        words += ["--ro-bind", os.environ["SERVER_BINARY"], "/usr/local/bin/geminga"]
        for name in ("hosts", "nsswitch.conf"):
            words += ["--ro-bind", self._site / name, f"/etc/{name}"]
        for it in self._container["volumeMounts"]:
            mode = "--ro-bind" if it.get("readOnly") else "--bind"
            words += [mode, volumes[it["name"]], it["mountPath"]]
        assert self._container["securityContext"]["readOnlyRootFilesystem"]
        return [*words, "--remount-ro", "/", "--chdir", workdir]

    def _start(self, command, **streams):
        security = self._spec["securityContext"]
        with tempfile.TemporaryFile() as bpf:
            write_filter(security["seccompProfile"]["type"], bpf)
            words = self.host.command(
                *("bwrap", "--unshare-pid", "--as-pid-1", *self._mounts()),
                *("--seccomp", str(bpf.fileno()), "/usr/bin/setpriv", f"--groups={self._group}"),
                *(f"--reuid={security['runAsUser']}", f"--regid={security['runAsGroup']}"),
                *command,
            )
            return subprocess.Popen(
                words,
                env=self._variables(),
                stdin=subprocess.DEVNULL,
                pass_fds=[bpf.fileno()],
                **streams,
            )

    def _signal(self, number):
        os.kill(int(run("pgrep", "--parent", str(self._process.pid))), number)

    def passes(self, kind):
        probe = self._container[kind]
        action, seconds = probe.get("httpGet") or probe["tcpSocket"], probe.get("timeoutSeconds", 1)
        address = (self.host.address, self.ports[action["port"]])
        try:
            if "path" not in action:
                socket.create_connection(address, seconds).close()
                return True
            connection = http.client.HTTPConnection(*address, seconds)
            if action["scheme"] == "HTTPS":
                # A kubelet verifies nothing.
                unverified = ssl._create_unverified_context()
                connection = http.client.HTTPSConnection(
                    *address, timeout=seconds, context=unverified
                )
            connection.request("GET", action["path"])
            return 200 <= connection.getresponse().status < 400
        except (OSError, http.client.HTTPException):
            return False

    def look(self):
        """Probes it or goes on stopping it. Returns whether it still exists."""
        status = self._process.poll()
        if status == 0 and self._is_signalled:
            return False
        if status is not None:
            raise Failure(f"{self.name} exited with {status}: {self.log.read_text()[-2000:]}")
        if self.deleted_at:
            hook = self._container.get("lifecycle", {}).get("preStop", {"sleep": {"seconds": 0}})
            waited = time.monotonic() - self.deleted_at
            assert waited < self._spec["terminationGracePeriodSeconds"], self.name
            if waited >= hook["sleep"]["seconds"] and not self._is_signalled:
                self._signal(signal.SIGTERM)
                self._is_signalled = True
        elif not self.is_ready:
            self._has_started = self._has_started or self.passes("startupProbe")
            delay = self._container["readinessProbe"].get("initialDelaySeconds", 0)
            is_due = self._has_started and time.monotonic() - self.started_at >= delay
            self.is_ready = is_due and self.passes("readinessProbe")
        return True

    def delete(self):
        self.deleted_at, self.is_ready = time.monotonic(), False

    def execute(self, *command):
        process = self._start(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        output, errors = process.communicate()
        assert process.returncode == 0, output + errors
        return output

    def discard(self):
        if self._process.poll() is None:
            self._signal(signal.SIGKILL)
            self._process.wait()
