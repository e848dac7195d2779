"""The heart fit with each site in a network namespace of its own, through a partition and `kill -9`.

python studies/namespaces.py DATA

It needs Linux, root, iproute2 and nftables. The namespaces have no route to anything but one another,
and are removed at the end. Exits with 1 unless every broken run ends on the unbroken run's bits.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FORMULA = "disease ~ age + sex + C(cp) + trestbps + thalach + exang + oldpeak"
COLUMNS = "disease,age,sex,cp,trestbps,thalach,exang,oldpeak"
METHOD = "--method scaffold --step 1 --local-steps 10 --rounds 100 --checkpoint-every 5"
NETWORK, PORT = "10.77.0", 9092
FAULT_AT_EXCHANGE = 13
PARTITION_SECONDS = 75  # long enough for Flower to drop its requests and to mark the site as gone
PATIENCE = 600
CUT = "table inet cut { chain input { type filter hook input priority 0; policy drop; }; chain output { type filter hook output priority 0; policy drop; }; }"  # noqa: E501


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.05)


class Hosts:
    """A namespace for the coordinator, which holds the bridge, and one for each site."""

    def __init__(self, stack, folder, files):
        self.stack, self.folder, self.files, self.processes = stack, folder, files, {}
        self.add("hub")
        self.ip("hub", "link add bridge0 type bridge")
        self.ip("hub", f"address add {NETWORK}.1/24 dev bridge0")
        self.ip("hub", "link set bridge0 up")
        for number, site in enumerate(files, 2):
            self.add(site)
            self.ip("hub", f"link add port{number} type veth peer name eth0 netns {self.namespace(site)}")
            self.ip("hub", f"link set port{number} master bridge0 up")
            self.ip(site, f"address add {NETWORK}.{number}/24 dev eth0")
            self.ip(site, "link set eth0 up")
        stack.callback(lambda: [self.kill(who) for who in list(self.processes)])

    def namespace(self, host):
        return f"fedkeel-{os.getpid()}-{host}"

    def add(self, host):
        subprocess.run(["ip", "netns", "add", self.namespace(host)], check=True)
        self.stack.callback(subprocess.run, ["ip", "netns", "delete", self.namespace(host)])
        self.ip(host, "link set lo up")

    def ip(self, host, command):
        subprocess.run(["ip", "-n", self.namespace(host), *command.split()], check=True)

    def run(self, host, *command):
        command = ["ip", "netns", "exec", self.namespace(host), *command]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    def launch(self, who, host, *arguments):
        command = ["ip", "netns", "exec", self.namespace(host), sys.executable, "-m", "fedkeel", *arguments]
        with (self.folder / f"{who}.out").open("w") as out, (self.folder / f"{who}.err").open("w") as err:
            self.processes[who] = subprocess.Popen(command, stdout=out, stderr=err, cwd=self.folder)
        return self.processes[who]

    def kill(self, who):
        process = self.processes.pop(who)
        process.kill()
        process.wait()

    def said(self, who, stream="out"):
        return (self.folder / f"{who}.{stream}").read_text()

    def start(self):
        self.launch("superlink", "hub", "federation", "start", "heart")
        until(lambda: "listening" in self.said("superlink"))

    def join(self, site):
        self.launch(
            site, site, "join", f"heart/invitations/{site}.json", self.files[site], "--allow", COLUMNS
        )

    def fit(self, name):
        options = ["--formula", FORMULA, *METHOD.split(), "--checkpoint", name, "--json"]
        return self.launch("analyst", "hub", "fit", "--federation", "heart", *options)

    def exchanges_at(self, site):
        return (self.folder / f"heart/invitations/{site}.site/site.log").read_text().count(": exchange\n")


def partition(hosts, name):
    hosts.run("hungary", "nft", CUT)
    time.sleep(PARTITION_SECONDS)
    hosts.run("hungary", "nft", "delete table inet cut")


def kill_site(hosts, name):
    for pid in subprocess.check_output(["ip", "netns", "pids", hosts.namespace("va")]).split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)
    hosts.kill("va")
    hosts.join("va")


def kill_coordinator(hosts, name):
    hosts.kill("analyst")
    hosts.kill("superlink")
    hosts.start()
    hosts.fit(name)


def trial(hosts, fault):
    name = "unbroken" if fault is None else fault.__name__
    began, before = time.monotonic(), hosts.exchanges_at("cleveland")
    analyst = hosts.fit(name)
    if fault is not None:
        until(
            lambda: (
                hosts.exchanges_at("cleveland") >= before + FAULT_AT_EXCHANGE or analyst.poll() is not None
            )
        )
        if analyst.poll() is not None:
            sys.exit(f"the fit ended before the fault: {hosts.said('analyst', 'err')}")
        fault(hosts, name)
    if hosts.processes["analyst"].wait(PATIENCE):
        sys.exit(f"{name}: {hosts.said('analyst', 'err')}")
    result = json.loads(hosts.said("analyst"))
    served = hosts.exchanges_at("cleveland") - before
    print(f"{name:<17}{time.monotonic() - began:5.0f} s{served:5} of the run's requests at one site", end="")
    return result["coefficients"], result["std_errors"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    files = {path.stem: path.resolve() for path in sorted(parser.parse_args().data.glob("heart/*.csv"))}
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the namespaces are removed
    with contextlib.ExitStack() as stack:
        hosts = Hosts(stack, Path(stack.enter_context(tempfile.TemporaryDirectory())), files)
        hosts.launch(
            "create", "hub", "federation", "create", "heart", *files, f"--address={NETWORK}.1:{PORT}"
        ).wait()
        hosts.start()
        for site in files:
            hosts.join(site)
        until(lambda: all("joined" in hosts.said(site) for site in files))
        listening = sum(len(hosts.run(site, "ss", "-Hltun").splitlines()) for site in files)
        print(f"ports open at the sites: {listening}")
        unbroken, alike = trial(hosts, None), []
        print(flush=True)
        for fault in (partition, kill_site, kill_coordinator):
            alike.append(trial(hosts, fault) == unbroken)
            print("   the same bits" if alike[-1] else "   ANOTHER RESULT", flush=True)
    return 0 if all(alike) else 1


if __name__ == "__main__":
    sys.exit(main())
