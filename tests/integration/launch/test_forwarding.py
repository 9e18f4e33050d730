"""`run` on one node reaches the ranks on another, through the real launchers and a stand-in for ssh."""

import json
import shutil
import sys

import pytest

from tests.support.jobs import BIN
from train_exporter.cli.main import main
from train_exporter.launch.packed_variables import OPEN_MPI_VARIABLE

AWKWARD = "a b;c,d=e '\"$(touch ran) `touch ran` $HOME %n %h \\ * é\nnext line"
SECRET = "authorization=Bearer hunter2"
GIVEN = {"OTEL_RESOURCE_ATTRIBUTES": AWKWARD, "OTEL_EXPORTER_OTLP_HEADERS": SECRET, "TRAIN_EXPORTER_GRACE": "1 h"}
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}


def installed(package, *names):
    program = next(filter(None, map(shutil.which, names)), None)
    assert program, f"{names[0]} is not installed; it is in the package {package}"
    return program


def open_mpi(site):
    program = installed("openmpi-bin", "mpirun.openmpi", "orterun", "prterun")
    return [program, "--host", "near:2,far:2", "--bind-to", "none", "-n", "4", sys.executable]


def open_mpi_in_a_script(site):
    return ["sh", "-c", 'cd / && "$@"; exit', "script", *open_mpi(site)]


def mpich(site):
    return [installed("mpich", "mpiexec.hydra"), "-hosts", "near:2,far:2", "-n", "4", sys.executable]


def deepspeed(site, launcher="pdsh", *options):
    """DeepSpeed's ranks run in its own Python, so install train-exporter there too."""
    (site.folder / "hosts").write_text("near slots=2\nfar slots=2\n")
    installed("pdsh", "pdsh")
    program = installed("deepspeed", "deepspeed")
    return [program, f"--hostfile={site.folder}/hosts", "--no_local_rank", "--launcher", launcher, *options]


def deepspeed_over_open_mpi(site):
    return deepspeed(site, "openmpi", "--launcher_args=--bind-to none")


def deepspeed_over_mpich(site):
    for name, program in (("mpirun", "mpiexec.hydra"), ("hydra_pmi_proxy", "hydra_pmi_proxy")):
        (site.folder / "bin" / name).symlink_to(installed("mpich", program))
    return deepspeed(site, "mpich")


def slow(launcher):
    return pytest.param(launcher, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "launcher",
    [open_mpi, open_mpi_in_a_script, *map(slow, (mpich, deepspeed, deepspeed_over_open_mpi, deepspeed_over_mpich))],
)
def test_settings_reach_every_node_as_text_and_each_run_is_one_job(site, launcher, capsys):
    command, env = launcher(site), GIVEN | AS_ROOT
    run = site.run("--stall-after=77", "--", *command, *site.probe("first", "--step"), env=env)
    ranks = site.ranks("first", 4)
    assert sorted((rank["rank"], rank["host"], rank["local_rank"]) for rank in ranks) == [
        *((0, "near", 0), (1, "near", 1), (2, "far", 0), (3, "far", 1))
    ]
    for rank in ranks:
        assert (GIVEN | {"TRAIN_EXPORTER": "1", "TRAIN_EXPORTER_STALL_AFTER": "77"}).items() <= rank["environ"].items()
    (job,) = {rank["job"] for rank in ranks}
    assert len({rank["key"] for rank in ranks}) == 2

    def verdict():
        main(["diagnose", "--json", site.near.address, site.far.address])
        return json.loads(capsys.readouterr().out)

    site.until(lambda: [verdict().get(key) for key in ("job", "status", "world_size")] == [job, "healthy", 4])
    command_lines = "\n".join(site.command_lines().values())
    (site.folder / "first" / "told-finish").touch()
    site.finish(run)
    assert "no rank attached" not in site.log
    assert list((site.folder / "work").iterdir()) == []

    command_lines += (site.folder / "ssh-commands").read_text() + site.log
    assert "hunter2" not in command_lines
    packed = next(filter(None, (rank["environ"].get(OPEN_MPI_VARIABLE) for rank in ranks)), None)
    if launcher is deepspeed:
        assert "DeepSpeed puts OTEL_EXPORTER_OTLP_HEADERS on command lines" in site.log
    else:
        assert packed not in command_lines

    site.finish(site.run("--", *command, *site.probe("second"), env=AS_ROOT))
    (other,) = {rank["job"] for rank in site.ranks("second", 4)}
    assert other != job


@pytest.mark.parametrize("launcher", [open_mpi, slow(mpich)])
def test_a_run_for_each_rank_is_still_one_job(site, launcher):
    *mpirun, python = launcher(site)
    jobs = []
    for name in ("first", "second"):
        run = [str(BIN / "train-exporter"), "run", "--", python, *site.probe(name)]
        site.finish(site.start(site.near, *mpirun, *run, env=AS_ROOT))
        ranks = site.ranks(name, 4)
        assert len({rank["key"] for rank in ranks}) == 2
        jobs += {rank["job"] for rank in ranks}
    assert len(jobs) == len(set(jobs)) == 2


@pytest.mark.slow
def test_deepspeed_still_reads_the_users_own_files_even_one_that_the_script_writes(site):
    (site.folder / "home" / ".deepspeed_env").write_text("FROM_HOME=1\nTRAIN_EXPORTER_GRACE=9\n")
    script = ["sh", "-c", 'echo FROM_SCRIPT=1 > .deepspeed_env && "$@"', "script"]
    (site.folder / "secrets").write_text("export OTEL_EXPORTER_OTLP_HEADERS=hunter2\n")
    command = deepspeed(site, "pdsh", f"--venv_script={site.folder}/secrets")
    site.finish(site.run("--grace=5", "--page-after=6", "--", *script, *command, *site.probe("run")))
    expected = {"FROM_HOME": "1", "FROM_SCRIPT": "1", "TRAIN_EXPORTER_GRACE": "9", "TRAIN_EXPORTER_PAGE_AFTER": "6"}
    for rank in site.ranks("run", 4):
        assert expected.items() <= rank["environ"].items()
        assert rank["environ"]["OTEL_EXPORTER_OTLP_HEADERS"] == "hunter2"
