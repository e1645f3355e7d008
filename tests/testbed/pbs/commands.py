"""The stand-in's commands. Run as: commands.py DIRECTORY COMMAND ARGUMENT...

There is no server. All state is in DIRECTORY/state, and qsub leaves one process for each job, which
waits for room on the nodes, runs the job and ends it. The nodes are all this machine. As in PBS
without a site's hooks, a job is a set of sessions, and no variable names its GPUs.
"""

import contextlib
import fcntl
import getopt
import marshal
import os
import signal
import sys
import time

DIRECTORY, COMMAND, *ARGUMENTS = sys.argv[1:]
NODE = {"ncpus": 8, "ngpus": 2}
NODES = ("n1", "n2")
RESOURCES = {*NODE, "mem", "mpiprocs", "ompthreads", "host", "gpu_type"}
KILL_DELAY = 10
NO_HISTORY = "PBS is not configured to maintain job history"


@contextlib.contextmanager
def locked():
    """Yield the state, and store it afterwards."""
    with open(f"{DIRECTORY}/state", "r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        state = marshal.load(file)
        try:
            yield state
        finally:
            file.seek(0)
            marshal.dump(state, file)


def complain(text, status):
    print(f"{COMMAND}: {text}", file=sys.stderr)
    return status


def visible(state):
    return {id: job for id, job in state["jobs"].items() if state["history"] or not is_over(job)}


def is_over(job):
    return job["shown"]["job_state"] == "F"


def print_record(heading, attributes):
    print(heading)
    for name, value in attributes.items():
        line = f"    {name} = {value}"
        print("\n\t".join([line[:79], *(line[n : n + 71] for n in range(79, len(line), 71))]))
    print()


def print_recorded(argv):
    with open(f"{DIRECTORY}/{' '.join(argv)}") as file:
        print(file.read(), end="")


# The user's commands


def qsub(state):
    pairs, argv = getopt.getopt(ARGUMENTS, "fhA:N:j:l:m:o:q:r:")
    options = dict(pairs)
    asked = dict(value.split("=", 1) for option, value in pairs if option == "-l")
    queue, chunks = options.get("-q", "workq"), []
    for part in asked["select"].split("+"):
        count, *resources = part.split(":")
        chunks += [{"ncpus": "1", **dict(each.split("=") for each in resources)}] * int(count)
    hours, minutes, seconds = map(int, asked["walltime"].split(":"))
    walltime = hours * 3600 + minutes * 60 + seconds
    if unknown := chunks[0].keys() - RESOURCES:
        return complain(f"Unknown resource: {min(unknown)}", 187)
    if queue == "closed":
        return complain("Queue is not enabled", 173)
    if queue not in ("workq", "gpu"):
        return complain("Unknown queue", 170)
    if queue == "gpu" and walltime > 12 * 3600:
        return complain("Job violates queue and/or server resource limits", 188)

    id, is_held = f"{len(state['jobs'])}.login", "-h" in options
    shown = {"Job_Name": options["-N"], "job_state": "H" if is_held else "Q", "queue": queue}
    shown |= {"substate": 20 if is_held else 10, "Rerunable": options.get("-r") != "n"}
    shown |= {f"Resource_List.{name}": value for name, value in asked.items()}
    if "-A" in options:
        shown["Account_Name"] = options["-A"]
    job = {"shown": shown, "argv": argv, "chunks": chunks, "walltime": walltime, "sessions": []}
    job |= {"scatter": "scatter" in asked.get("place", ""), "nodes": [], "tasks": 1}
    state["jobs"][id] = job | {"qsubs_variables": dict(os.environ)}
    argv = [sys.executable, "-I", "-S", __file__, DIRECTORY, "serve", id]
    spawn(argv, {}, f"{DIRECTORY}/log")
    if state.pop("lose_answer", False):
        return -signal.SIGKILL
    print(id)
    return 0


def qselect(state):
    options = dict(getopt.getopt(ARGUMENTS, "HN:t:u:")[0])
    if "-H" in options and not state["history"]:
        return complain(NO_HISTORY, 0)
    for id, job in state["jobs"].items():
        name = job["shown"]["Job_Name"]
        is_recent = "-t" not in options or job.get("ended", "") >= options["-t"].split(".")[2]
        if is_over(job) == ("-H" in options) and options.get("-N", name) == name and is_recent:
            print(id)
    return 0


def qstat(state):
    pairs, ids = getopt.getopt(ARGUMENTS, "BQfx")
    status, with_finished = 0, ("-x", "") in pairs
    if not ids:
        print_recorded(["qstat", *ARGUMENTS])
    for id in ids:
        job = visible(state).get(id)
        if with_finished and not state["history"]:
            complain(f"{NO_HISTORY} {id}", 0)
        elif not job:
            status = complain(f"Unknown Job Id {id}", 153)
        elif is_over(job) and not with_finished:
            advice = "use -x or -H to obtain historical job information"
            status = complain(f"{id} Job has finished, {advice}", 35)
        else:
            print_record(f"Job Id: {id}", job["shown"])
    return status


def pbsnodes(state):
    print_recorded(["pbsnodes", *ARGUMENTS])


def qdel(state):
    status = 0
    for id in ARGUMENTS:
        job = visible(state).get(id)
        if not job:
            status = complain(f"Unknown Job Id {id}", 153)
        elif is_over(job):
            status = complain(f"Job has finished {id}", 35)
        elif job["nodes"]:
            job.setdefault("deleted_by", "alice")
        else:
            finish(job, 91, "terminated")
    return status


def pbs_attach():
    pairs, argv = getopt.getopt(ARGUMENTS, "j:p:")
    options = dict(pairs)
    with locked() as state:
        state["jobs"][options["-j"]]["sessions"].append(os.getsid(int(options.get("-p", 0))))
    if argv:
        os.execvp(argv[0], argv)


def pbsdsh():
    """Start a task for each line of the node file. Their output goes to the job's."""
    id = os.environ["PBS_JOBID"]
    with locked() as state:
        job = state["jobs"][id]
        tasks = [start_task(id, job, node, ARGUMENTS[1:]) for node in node_file(job)]
    for pid in tasks:
        os.waitpid(pid, 0)


# A job's own process


def spawn(argv, env, output):
    files = [
        (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
        (os.POSIX_SPAWN_OPEN, 1, output, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600),
        (os.POSIX_SPAWN_DUP2, 1, 2),
    ]
    return os.posix_spawn(
        argv[0], argv, env, file_actions=files, setsid=True, setsigdef=[signal.SIGPIPE]
    )


def node_file(job):
    pairs = zip(job["nodes"], job["chunks"], strict=True)
    return [node for node, chunk in pairs for _ in range(int(chunk.get("mpiprocs", 1)))]


def start_task(id, job, node, argv):
    theirs = job["qsubs_variables"]
    env = {"PATH": "/bin:/usr/bin", "HOME": theirs["HOME"], "PBS_O_PATH": theirs["PATH"]}
    env |= {"PBS_JOBID": id, "PBS_JOBNAME": job["shown"]["Job_Name"]}
    env |= {"PBS_NODENUM": str(job["nodes"].index(node)), "PBS_TASKNUM": str(job["tasks"])}
    if job["tasks"] == 1:
        env["PBS_NODEFILE"] = f"{DIRECTORY}/{id}.nodes"
    job["tasks"] += 1
    os.chdir(env["HOME"])
    job["sessions"].append(spawn(argv, env, f"{DIRECTORY}/{id}.OU"))
    return job["sessions"][-1]


def place(state, job):
    """Give the job a node for each chunk, or else a comment that says why it waits."""
    free = {node: dict(NODE) for node in NODES}

    def take(node, chunk):
        free[node] = {name: free[node][name] - int(chunk.get(name, 0)) for name in NODE}

    for other in state["jobs"].values():
        for node, chunk in zip(other["nodes"], other["chunks"], strict=False):
            take(node, {} if is_over(other) else chunk)
    chosen = []
    for chunk in job["chunks"]:
        named = [node for node in NODES if chunk.get("host", node) == node]
        nodes = [node for node in named if not (job["scatter"] and node in chosen)]
        for name in NODE:
            wanted, left = int(chunk.get(name, 0)), sum(each[name] for each in free.values())
            if not (nodes := [node for node in nodes if free[node][name] >= wanted]):
                total = f"(R: {wanted} A: {left} T: {2 * NODE[name]})" if wanted > left else ""
                comment = f"Not Running: Insufficient amount of resource: {name} {total}"
                job["shown"]["comment"] = comment
                return
        take(nodes[0], chunk)
        chosen.append(nodes[0])
    job["nodes"] = chosen


def signal_sessions(job, signum):
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            if os.getsid(pid) in job["sessions"]:
                os.kill(pid, signum)


def finish(job, substate, how):
    job["shown"] |= {"job_state": "F", "substate": substate}
    if "comment" in job["shown"] and "terminated" not in job["shown"]["comment"]:
        job["shown"]["comment"] += f" and {how}"
    job["ended"] = time.strftime("%Y%m%d%H%M", time.gmtime())


def start(id, job):
    with open(f"{DIRECTORY}/{id}.nodes", "w") as file:
        file.writelines(f"{node}\n" for node in node_file(job))
    when = time.strftime("%a %b %d at %H:%M")
    where = "+".join(f"({node})" for node in job["nodes"])
    job["shown"] |= {"job_state": "R", "substate": 42, "comment": f"Job run at {when} on {where}"}
    job["started"] = time.monotonic()
    start_task(id, job, job["nodes"][0], job["argv"])


def watch(id, job):
    """End a running job if it has exited, has been deleted or is over its walltime."""
    now, shown = time.monotonic(), job["shown"]
    pid, status = os.waitpid(job["sessions"][0], os.WNOHANG)
    if pid:
        signal_sessions(job, signal.SIGKILL)
        code = os.waitstatus_to_exitcode(status)
        shown["Exit_status"] = code if code >= 0 else 256 - code
        if "deleted_by" in job:
            finish(job, 91, "terminated")
        elif "signalled" in job:
            shown["Exit_status"] = -29
            finish(job, 93, "exceeded resource walltime")
        else:
            finish(job, *((93, "failed") if code else (92, "finished")))
    elif "signalled" in job:
        if now > job["signalled"] + KILL_DELAY:
            signal_sessions(job, signal.SIGKILL)
    elif "deleted_by" in job or now > job["started"] + job["walltime"]:
        if "deleted_by" in job:
            shown["comment"] += f" and terminated by {job['deleted_by']}@login"
        else:
            with open(f"{DIRECTORY}/{id}.OU", "a") as file:
                used = f"walltime {now - job['started']:.0f} exceeded limit {job['walltime']}"
                print(f"=>> PBS: job killed: {used}", file=file)
        job["signalled"] = now
        signal_sessions(job, signal.SIGTERM)


def serve():
    (id,) = ARGUMENTS
    while True:
        with locked() as state:
            job = state["jobs"][id]
            if job["shown"]["job_state"] == "Q":
                place(state, job)
                if job["nodes"]:
                    start(id, job)
            elif job["shown"]["job_state"] == "R":
                watch(id, job)
            if is_over(job):
                return
        time.sleep(0.1)


def refuse_connection():
    print("Connection refused", file=sys.stderr)
    if COMMAND == "qdel":
        print("Couldn't connect to cluster: login", file=sys.stderr)
    else:
        complain("cannot connect to server login (errno=15010)", 0)
    return 255 if COMMAND == "qstat" else 162


def main():
    command = globals()[COMMAND]
    if command in (serve, pbsdsh, pbs_attach):  # these run on a node
        return command()
    with locked() as state:
        status = refuse_connection() if state["is_down"] else command(state)
    if status and status < 0:
        os.kill(os.getpid(), -status)
    return status


sys.exit(main())
