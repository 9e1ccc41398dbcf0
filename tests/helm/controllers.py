"""Enough of Kubernetes for rendered objects: workloads, Services and DNS.

Each pod gets a new address, which the others learn late. Clients learn only Services' names.
"""

import shutil
import time

from network import Network
from pods import Pod
from support import run, wait_until

DNS_SECONDS = 2
HOSTS_MAX = 24


def write_hosts(file, lines):
    """In place and at one length, since it is mounted and may be read meanwhile."""
    file.touch()
    with file.open("r+") as hosts:
        hosts.write("\n".join(["127.0.0.1 localhost", *lines, ""]).ljust(4096, "\n"))


class Kubernetes:
    def __init__(self, site):
        self._site, self._objects = site, []
        self.network = Network(f"host{number}" for number in range(HOSTS_MAX))
        self.free_hosts = list(self.network.hosts.values())
        self.pods, self.names = {}, {}
        (site / "nsswitch.conf").write_text("hosts: files\n")
        self._publish()
        run("mount", "--bind", str(site / "nsswitch.conf"), "/etc/nsswitch.conf")
        run("mount", "--bind", str(site / "services"), "/etc/hosts")

    def close(self):
        for pod in self.pods.values():
            pod.discard()
        run("umount", "/etc/hosts", "/etc/nsswitch.conf")

    def apply(self, objects):
        """Returns once every pod is of these objects, and ready."""
        self._objects = objects
        self.settle()

    def settle(self):
        """It waits for as long as pods go on becoming ready."""
        while not self._step():
            before = self._updated()
            wait_until(lambda n=before: self._step() or self._updated() > n, "a pod", pause=0.2)
        for pod in self.pods.values():
            assert pod.passes("livenessProbe"), pod.name

    def lose_machine(self, name):
        """The pod ends without a word, and comes back with empty volumes."""
        pod = self.pods.pop(name)
        self._unplug(pod)
        pod.discard()
        for volume in pod.claims().values():
            shutil.rmtree(volume)

    def _unplug(self, pod):
        self.network.clients.configure(f"link set {pod.host.name} nomaster")

    def _workloads(self):
        return [it for it in self._objects if it["kind"] in ("StatefulSet", "Deployment")]

    def _updated(self):
        return sum(it.is_ready and it.workload in self._objects for it in self.pods.values())

    def _step(self):
        for name, pod in list(self.pods.items()):
            if not pod.look():
                self._unplug(self.pods.pop(name))
        for workload in self._workloads():
            self._control(workload)
        self._publish()
        return self._updated() == sum(it["spec"]["replicas"] for it in self._workloads())

    def _control(self, workload):
        """A Deployment is updated as a StatefulSet is, so with one pod fewer and not one more."""
        spec = workload["spec"]
        assert workload["kind"] == "Deployment" or spec["podManagementPolicy"] == "Parallel"
        names = [f"{workload['metadata']['name']}-{it}" for it in range(spec["replicas"])]
        for name in (it for it in names if it not in self.pods):
            self.pods[name] = Pod(name, workload, self.free_hosts.pop(), self._site)
        for pod in (self.pods[it] for it in reversed(names)):
            if pod.workload != workload and not pod.deleted_at:
                pod.delete()
            if not pod.is_ready:
                break

    def _publish(self):
        services = []
        for service in (it for it in self._objects if it["kind"] == "Service"):
            spec, name = service["spec"], service["metadata"]["name"]
            domain = f"{name}.{service['metadata']['namespace']}.svc.cluster.local"
            for pod in self.pods.values():
                is_chosen = spec["selector"].items() <= pod.labels.items()
                if not is_chosen or not (pod.is_ready or spec.get("publishNotReadyAddresses")):
                    continue
                is_known = time.monotonic() - pod.started_at >= DNS_SECONDS
                if spec.get("clusterIP") != "None":
                    assert all(it["port"] == pod.ports[it["targetPort"]] for it in spec["ports"])
                    services.append(f"{pod.host.address} {domain}")
                elif is_known and pod.workload["spec"].get("serviceName") == name:
                    self.names[f"{pod.name}.{domain}"] = pod.host.address
        pods = [f"{address} {name}" for name, address in self.names.items()]
        write_hosts(self._site / "hosts", pods + services)
        write_hosts(self._site / "services", services)
