"""A real one-node Slurm, inside a test host (see nodes.py), with its own key, config and state.

It claims 32 cores and 4 GPUs, which are empty files. Where the machine has cgroup v1's freezer, Slurm tracks a job's
processes with it, as clusters do, and so signals and kills the watcher along with the job.
"""

import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests.support.waiting import wait_for

_FREEZER = Path("/sys/fs/cgroup/freezer")
_CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/{tracking}
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=32 Gres=gpu:4
PartitionName=all Nodes=ALL Default=YES
"""


class Slurm:
    def __init__(self, node, folder):
        self.node, self.folder = node, folder
        self.env = {"PATH": f"{os.environ['PATH']}:/usr/sbin", "SLURM_CONF": str(folder / "slurm.conf")}
        self.kills_every_process = _FREEZER.is_dir()

    def call(self, *command, env=None, cwd=None):
        environ = self.env | (env or {})
        done = subprocess.run([*self.node.prefix, *command], env=environ, cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, f"{command}: {done.stderr}\n{self.logs()}"
        return done.stdout.strip()

    def submit(self, *arguments, env, cwd):
        """Returns the job's id."""
        return self.call("sbatch", "--parsable", *map(str, arguments), env=env, cwd=cwd)

    def state(self, job_id):
        return self.call("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job_id}")

    def logs(self):
        return "\n".join(f"{log.name}:\n{log.read_text()[-3000:]}" for log in self.folder.glob("*.log"))


@contextmanager
def _own_cgroup(link):
    """A child of our own cgroup, which Slurm takes for the root."""
    ours = next(line for line in Path("/proc/self/cgroup").read_text().splitlines() if ":freezer:" in line)
    root = Path(tempfile.mkdtemp(prefix="slurm-test-", dir=_FREEZER / ours.partition(":freezer:")[2].lstrip("/")))
    link.parent.mkdir()
    link.symlink_to(root)

    def removed():
        for folder, _, _ in os.walk(root, topdown=False):
            with suppress(OSError):  # busy until its last process has been reaped
                os.rmdir(folder)
        return not root.exists()

    try:
        yield
    finally:
        wait_for(removed, what=f"{root} to empty")


def _kill_all_on(node):
    """Step daemons and watchers leave their parents, but not the node."""
    namespace = os.readlink(f"/proc/{node.pid}/ns/net")
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if process.pid != node.pid and os.readlink(f"/proc/{process.pid}/ns/net") == namespace:
                process.kill()


@contextmanager
def one_node_slurm(node):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))  # short, for sockets
        slurm = Slurm(node, folder)
        missing = [name for name in ("munged", "slurmctld", "slurmd") if not shutil.which(name, path=slurm.env["PATH"])]
        assert not missing, f"{', '.join(missing)} not installed; on Debian: apt-get install slurm-wlm munge"
        assert os.geteuid() == 0, "slurmd needs root"
        tracking = "cgroup" if slurm.kills_every_process else "linuxproc"
        (folder / "slurm.conf").write_text(_CONFIG.format(host=node.name, folder=folder, tracking=tracking))
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3]\n")
        for number in range(4):
            (folder / f"gpu{number}").touch()
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        if slurm.kills_every_process:
            (folder / "cgroup.conf").write_text(f"CgroupPlugin=cgroup/v1\nCgroupMountpoint={folder}/cgroup\n")
            stack.enter_context(_own_cgroup(folder / "cgroup" / "freezer"))

        def start(name, *arguments):
            with (folder / f"{name}.log").open("w") as log:
                daemon = subprocess.Popen(
                    [*node.prefix, name, *arguments], env=slurm.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
                )
            stack.callback(daemon.wait)
            stack.callback(_kill_all_on, node)

        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        start("munged", "--foreground", "--force", *(f"--{flag}={folder}/munge.{end}" for flag, end in files.items()))
        wait_for((folder / "munge.socket").exists, 30, slurm.logs)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        wait_for(lambda: slurm.call("sinfo", "--noheader", "--format=%T") == "idle", 60, slurm.logs)
        yield slurm
