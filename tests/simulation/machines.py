"""Models of the machines behind a link: plain hosts, TPU VMs, and a Slurm login node."""

import asyncio
import re

from runnerd.agent import messages
from runnerd.link.channel import LinkError
from runnerd.link.machine import Facts, Result
from tests.simulation import invariants
from tests.simulation.agent import Agent
from tests.simulation.configs import GPUS_IN_A_NODE


class Site:
    """What is on a machine, whether or not a daemon is connected."""

    def __init__(self, world, name, gpus=0):
        self.world, self.name = world, name
        self.gpus = [f"GPU-{name}-{number}" for number in range(gpus)]
        self.mailboxes = {}
        self.queue = {}  # Slurm's: name -> [id, state]
        self.accelerator = ""  # of a TPU VM
        self.link = None
        self.down_until = self.frozen_until = 0

    def push(self, name):
        """Send the named allocation's report to the daemon, if one is connected."""
        if self.link and not self.link.problem:
            self.link.pass_on(name)

    def cut(self, seconds):
        """Take the link down for so long."""
        self.down_until = max(self.down_until, self.world.now + seconds)
        for delay in (0, seconds + 0.01):
            self.world.at(delay, lambda: self.link and self.link.changed())

    def held(self):
        """Yield the agents whose hardware is taken or asked for."""
        for name, agent in self.mailboxes.items():
            if agent.alive or self.queue.get(name, [0, ""])[1] == "PENDING":
                yield agent

    def slurm_state(self, name):
        state, agent = self.queue[name][1], self.mailboxes.get(name)
        return "COMPLETED" if state == "RUNNING" and not (agent and agent.alive) else state

    def sbatch(self, name):
        self.queue[name] = [self.world.next_id(), "PENDING"]
        self.world.after(self.world.random.choice(self.world.queue_waits), self._schedule, name)
        return self.queue[name][0]

    def _schedule(self, name):
        if self.queue[name][1] == "PENDING":
            agent = self.mailboxes.get(name)
            self.queue[name][1] = "RUNNING" if agent and not agent.is_purged else "FAILED"
            if self.queue[name][1] == "RUNNING":
                agent.start()

    def preempt(self, agent, silently):
        if agent.spec.allocation in self.queue:
            self.queue[agent.spec.allocation][1] = "PREEMPTED"
        agent.exit("preempted", silently=silently, interrupted=True)

    def squeue(self):
        states = {name: self.slurm_state(name) for name in self.queue}
        purged = self.world.fault(0.3)
        return "JOBID|NAME|STATE|START_TIME|PARTITION QOS|REASON\n" + "".join(
            f"{self.queue[name][0]}|{name}|{state}|N/A|gpu|None\n"
            for name, state in states.items()
            if state in ("PENDING", "RUNNING") or not purged
        )

    def scancel(self, name):
        self.world.require(name not in self.world.foreign, "foreign", name)
        if name in self.queue and self.slurm_state(name) in ("PENDING", "RUNNING"):
            self.queue[name][1] = "CANCELLED"
            if name in self.mailboxes:
                self.mailboxes[name].end_by_daemon()


class Machine:
    """One daemon's link to a site, in place of `runnerd.link.machine.Machine`."""

    def __init__(self, site, config, on_report, on_change):
        self.site, self.world, self.config = site, site.world, config
        self._on_report, self._on_change = on_report, on_change
        self._seen = {}
        site.link = self

    @property
    def problem(self):
        return "the link is down" if self.world.now < self.site.down_until else ""

    def changed(self):
        self._on_change()
        for name in list(self._seen):
            self.site.push(name)

    def pass_on(self, name):
        agent = self.site.mailboxes.get(name)
        if agent and name in self._seen and agent.written not in (None, self._seen[name]):
            self._seen[name] = agent.written
            self._on_report(name, agent.written)

    def _call(self, what, function, chance=0.02):
        if self.problem:
            raise LinkError(self.problem)
        return self.world.call(f"{self.site.name}: {what}", function, LinkError, chance)

    async def run(self):
        await asyncio.Event().wait()

    async def facts(self):
        return Facts("/home/me", "me", "x86_64", "/work", "/work/agent")

    async def scratch_dir(self):
        return "/work"

    async def exists(self, path):
        return await self._call("exists", lambda: True)

    async def sees_owner(self, *owner):
        return False

    sees_any = sees_owner

    async def tidy(self):
        pass

    async def agent_log(self, name):
        return ""

    async def agent_script(self, name, launcher):
        return ""

    async def inventory(self, timeout, idle_mib):
        gpus = [messages.Gpu(g, str(n), "nvidia", "", g) for n, g in enumerate(self.site.gpus)]
        gpus[0] = gpus[0]._replace(holder="a person is using it")
        return await self._call("inventory", lambda: messages.Inventory(gpus))

    async def survey(self, prefix):
        def find():
            return {
                name: (agent.spec, agent.written)
                for name, agent in self.site.mailboxes.items()
                if not agent.is_purged  # only some days later does it count as left over
            }

        return await self._call("survey", find)

    def adopt(self, name):
        self._seen.setdefault(name, None)

    async def open_mailbox(self, spec):
        self.adopt(spec.allocation)
        agent = Agent(self.world, self.site, spec)
        self.world.agents.append(agent)
        mailboxes = self.site.mailboxes
        await self._call("open", lambda: bool(mailboxes.setdefault(spec.allocation, agent)))

    async def send_order(self, name, order):
        if isinstance(order, messages.Start) and name in self.site.mailboxes:
            invariants.check_hardware(self.world, self.site.mailboxes[name])

        def put():
            if name in self.site.mailboxes:
                self.world.after(0.2, self.site.mailboxes[name].obey, order)

        await self._call(f"order {type(order).__name__} {order[0]}", put, 0.05)

    async def collect_reports(self):
        await self._call("collect", lambda: None)
        for name in list(self._seen):
            self.pass_on(name)

    async def start_agent(self, name):
        def start():
            agent = self.site.mailboxes.get(name)  # its VM may have been deleted meanwhile
            if agent and agent.started_at is None:  # only the first agent gets a mailbox
                agent.start()

        await self._call(f"start {name}", start, 0.05)
        return self.world.next_id()

    async def living_agents(self, names):
        return await self._call("alive", lambda: {a.spec.allocation for a in self.site.held()})

    async def end_agent(self, name):
        await self._call(f"end {name}", lambda: self._end(name))
        return ""

    async def remove_files(self, name, is_gone=True):
        def remove():
            self._end(name)  # a job does not survive the loss of its workspace
            self.site.mailboxes.pop(name, None)

        await self._call(f"remove {name}", remove)
        return ""

    def _end(self, name):
        self.world.require(name not in self.world.foreign, "foreign", name)
        if name in self.site.mailboxes:
            self.site.mailboxes[name].end_by_daemon()

    async def command(self, argv, timeout, stdin="", env=None):
        site = self.site
        argv = argv[argv.index("sbatch") :] if "sbatch" in argv else argv
        name = next((a.partition("=")[2] for a in argv if "name=" in a), "")
        timed_out = Result(1, "", "Socket timed out on send/recv operation")

        def answer():
            if self.world.now < site.frozen_until:
                if argv[0] == "sbatch":  # the controller acts on it when it thaws
                    self.world.at(site.frozen_until - self.world.now + 5, site.sbatch, name)
                return timed_out
            if argv[0] == "squeue":
                return Result(0, site.squeue(), "")
            if argv[0] == "scancel":
                return Result(0, site.scancel(name) or "", "")
            if any(
                int(n) > GPUS_IN_A_NODE for n in re.findall(r"--gres=gpu:(\d+)", " ".join(argv))
            ):
                return Result(1, "", "sbatch: error: Requested node configuration is not available")
            if self.world.fault(0.05):
                return Result(1, "", "QOSMaxSubmitJobPerUserLimit")
            return Result(0, f"{site.sbatch(name)}\n", "")

        return await self._call(f"{argv[0]} {name}", answer, 0.05)
