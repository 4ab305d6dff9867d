import pytest
from commands import TINY, TRAINMARK, wait_for, write_workload

pytestmark = pytest.mark.cluster

TWO = [*TINY, "--nodes", 2, "--ranks", 2]
SLURM, OAR = ["--scheduler", "slurm"], ["--scheduler", "oar"]
# On the CPU a command is shown no GPU, so it looks at what its parent was started with.
SHOWS_ITS_AGENTS_GPUS = r"""
[workloads.shows]
command = ['sh', '-c', '''
    tr '\0' '\n' < /proc/$PPID/environ | sed -n s/^CUDA_VISIBLE_DEVICES=//p > gpus$RANK; echo rate: 1''']
rate = 'rate: (\S+)'
"""


def has_a_trial(run):
    return lambda: any(run.glob("trials/*/*/ending.json"))


def state(bed, run, **options):
    return bed.json("status", run, **options)["jobs"][-1]


def test_slurm_runs_two_nodes_and_returns_the_runs_exit_code(bed, folder):
    crashes = write_workload(folder, "crashes", "def build(self): raise KeyError")
    options = ["--quick", "--wait", "--gpus-per-node", 2, "--out", folder / "run"]
    report = bed.json("submit", "lenet", crashes, *SLURM, *TWO, *options, code=1)
    assert [case["status"] for case in report["cases"]] == ["ok", "failed"]
    assert len(set(report["cases"][0]["hosts"])) == 2
    assert report["platform"]["host"]["environment"]["CUDA_VISIBLE_DEVICES"] == "0,1"
    job = state(bed, folder / "run")
    assert job["state"] == "ended"
    assert job["complete"]
    granted = bed.do("on", "head", "scontrol", "show", "job", job["id"])
    assert "OverSubscribe=NO" in granted
    assert "mem=16000M" in granted  # the default is 100 MB a core
    assert f"{job['id']}.0" not in bed.do("on", "head", "squeue", "--steps")


def test_slurm_with_accounting_runs_mpirun_in_a_job(bed_with_accounting):
    bed, run = bed_with_accounting, bed_with_accounting.folder / "home" / "run"
    options = ["--launcher", "mpirun", "--directive=--clusters=testbed", "--quick", "--wait", "--out", run]
    assert bed.json("submit", "lenet", *TWO, *options)["cases"][0]["hosts"] == ["n1", "n2"]
    assert state(bed, run)["id"] == "1;testbed"
    wait_for(lambda: "COMPLETED" in bed.do("on", "head", "sacct", "-X"))
    settings = bed.folder / "slurm" / "slurm.conf"
    settings.write_text(settings.read_text().replace("MinJobAge=600", "MinJobAge=2"))
    bed.do("on", "head", "scontrol", "reconfigure")
    wait_for(lambda: not bed.do("on", "head", "squeue", "-h", "-t", "all").strip())
    assert state(bed, run)["detail"] == "COMPLETED"


def test_in_a_job_of_the_users_own_srun_is_chosen_and_a_larger_case_is_unsupported(bed, folder, untrained):
    command = [*TRAINMARK, "run", *untrained, *TINY, "--ranks", "2,4096", "--quick", "--out", folder / "run"]
    bed.do("on", "head", "salloc", "-N2", "--ntasks-per-node=4", "sh", "-c", '"$@" || true', "sh", *command)
    two, many = bed.json("report", folder / "run")["cases"]
    assert (len(set(two["hosts"])), many["status"]) == (2, "unsupported")


@pytest.mark.parametrize(
    ("asked", "seen"),
    [
        ("--gpus-per-task=1 --ntasks-per-node=2", ["0,1", "0,1"]),
        ("--gpus=3", ["0,1", "0"]),
        ("--exclusive", ["0,1", "0,1"]),
        ("--exclusive --gres=gpu:1", ["0", "0"]),
    ],
)
def test_each_host_sees_the_jobs_gpus_however_they_were_asked_for(bed, folder, asked, seen):
    (folder / "suite.toml").write_text(SHOWS_ITS_AGENTS_GPUS)
    options = ["--suite", folder / "suite.toml", "--site", bed.bare_site, "--stack", "bare", *TINY]
    command = [*TRAINMARK, "run", *options, "--ranks", 2, "--rounds", 1, "--out", folder / "run"]
    bed.do("on", "head", "salloc", "-N2", *asked.split(), *command)
    assert [(folder / f"gpus{rank}").read_text().strip() for rank in range(2)] == seen
    findings = bed.json("report", folder / "run")["findings"]
    assert any(finding["kind"] == "launch" for finding in findings) == (seen[0] != seen[1])


def test_the_variables_of_a_shell_or_of_another_job_do_not_change_a_slurm_job(bed, folder):
    run = folder / "run"
    variables = {
        "SBATCH_EXPORT": "NONE", "SBATCH_GRES": "gpu:1", "SBATCH_ARRAY_INX": "1-2", "SBATCH_WAIT": "1",
        "SBATCH_TIMELIMIT": "9", "SQUEUE_PARTITION": "other", "SCANCEL_NAME": "other",
        "SLURM_JOB_ID": "999", "SLURM_STEP_NUM_TASKS": "4", "CARRIED": "yes",
    }  # fmt: skip
    (folder / "site.toml").write_text(
        """[job]\nsetup = ['echo "seen: $CARRIED.$SLURM_STEP_NUM_TASKS."', 'exec sleep 300']"""
    )
    options = ["--site", folder / "site.toml", "--gpus-per-node", 2, "--time", "10m", "--out", run]
    [job] = bed.json("submit", "toy_reg", *SLURM, *options, env=variables)["jobs"]
    log = run / "jobs" / "001.log"
    wait_for(lambda: log.exists() and log.read_text())
    assert log.read_text() == "seen: yes..\n"
    assert bed.do("on", "head", "squeue", "-hj", job["id"], "-o", "%K %l %b") == "N/A 10:00 gres:gpu:2\n"
    assert state(bed, run, env=variables)["state"] == "running"
    bed.trainmark("cancel", run, env=variables)
    wait_for(lambda: state(bed, run)["state"] == "ended")


@pytest.mark.long
def test_a_slurm_time_limit_loses_nothing_and_a_follow_up_job_finishes(bed, folder, untrained):
    run = folder / "run"
    (folder / "slow").touch()
    options = ["--rounds", 15, "--time", "00:01:00", "--wait", "--out", run]
    before = bed.json("submit", *untrained, *SLURM, *TWO, *options, code=3)
    rates = before["cases"][0]["rates"]
    assert 0 < len(rates) < 15
    assert "Continue with" in (run / "jobs" / "001.log").read_text()
    (folder / "slow").unlink()
    elsewhere = ["--directive", f"--exclude={before['cases'][0]['hosts'][0]}", "--start-timeout", 600]
    after = bed.json("submit", "--resume", run, "--time", "10m", *elsewhere, "--wait")
    assert (len(after["cases"][0]["rates"]), after["cases"][0]["rates"][: len(rates)]) == (15, rates)
    assert "allocations" in {finding["kind"] for finding in after["findings"]}


@pytest.mark.parametrize("ending", ["warning", "cancel"])
def test_a_slurm_job_stops_cleanly_on_its_warning_or_when_cancelled(bed, folder, ending):
    run = folder / "run"
    [job] = bed.json("submit", "toy_reg", *SLURM, *TWO, "--rounds", 500, "--out", run)["jobs"]
    wait_for(has_a_trial(run))
    assert state(bed, run)["state"] == "running"
    if ending == "cancel":
        bed.trainmark("cancel", run)
    else:
        bed.do("on", "head", "scancel", "--batch", "--signal=USR1", job["id"])
    wait_for(lambda: state(bed, run)["state"] == "ended")
    [case] = bed.json("report", run)["cases"]
    assert case["status"] == "ok", case["reason"]
    assert (
        f"Stopped by SIG{'TERM' if ending == 'cancel' else 'USR1'}" in (run / "jobs" / "001.log").read_text()
    )


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (
            [*SLURM, "--partition", "main,no such; $(touch pwned)"],
            "invalid partition specified: no such; $(touch pwned)",
        ),
        ([*SLURM, "--nodes", 9], "Partition"),
        ([*SLURM, "--time", "5h"], "PENDING (Partition"),
        ([*OAR, "--nodes", 9], "not enough resources"),
    ],
)
def test_a_job_that_cannot_run_is_reported_with_the_schedulers_reason(bed, folder, options, reason):
    user = "tester" if "oar" in options else None
    done = bed.trainmark(
        "submit", "toy_reg", *TINY, *options, "--wait", "--out", folder / "run", code=2, user=user
    )
    assert reason in done.stderr
    wait_for(lambda: not bed.do("on", "head", "squeue", "-h").strip())


def test_a_job_whose_own_set_up_or_device_is_wrong_exits_2(bed, folder):
    done = bed.trainmark(
        "submit", "toy_reg", *SLURM, "--gpus-per-node", 1, "--wait", "--out", folder / "a", code=2
    )
    assert "An accelerator is expected here" in done.stderr
    (folder / "site.toml").write_text('scheduler = "slurm"\n[job]\nsetup = "source /no/such/profile"')
    done = bed.trainmark(
        "submit", "toy_reg", "--site", folder / "site.toml", "--wait", "--out", folder / "b", code=2
    )
    assert "set-up failed: source /no/such/profile" in done.stderr


def test_split_partitions_and_stacks_make_one_table(bed, folder, untrained):
    options = ["--stack", "twin", "--ranks", "1,2", "--ranks-per-node", 1, "--quick", "--time", "10m"]
    options += ["--split", "--partition", "main,other", "--wait", "--out", folder / "run"]
    report = bed.json("submit", *untrained, *SLURM, *TINY, *options, env={"SBATCH_PARTITION": "main"})
    assert len({case["id"] for case in report["cases"]}) == 8
    assert {(comparison["axis"], comparison["paired"]) for comparison in report["comparisons"]} == {
        ("stack", True), ("ranks", False), ("partition", False),
    }  # fmt: skip
    jobs = ",".join(job["id"] for job in bed.json("status", folder / "run")["jobs"])
    asked = bed.do("on", "head", "squeue", "-h", "-t", "all", "-j", jobs, "-o", "%P:%D").split()
    assert sorted(asked) == ["main:1", "main:2", "other:1", "other:2"]
    assert "Rates by partition, stack and ranks" in bed.trainmark("report", folder / "run", "--full").stdout


@pytest.mark.long
def test_oar_runs_two_nodes_and_stops_on_its_warning(bed, folder):
    run = folder / "run"
    options = ["--properties", "cluster = 'testbed'", "--rounds", 12, "--seconds", 1, "--out", run]
    [job] = bed.json("submit", "lenet", *OAR, *TWO, *options, user="tester")["jobs"]
    wait_for(has_a_trial(run))
    bed.do("on", "head", "oardel", "--checkpoint", job["id"])
    wait_for(lambda: state(bed, run)["state"] == "ended")
    assert "Stopped by SIGUSR2" in (run / "jobs" / "001.log").read_text()
    elsewhere = f"network_address <> '{bed.json('report', run)['cases'][0]['hosts'][0]}'"
    report = bed.json("submit", "--resume", run, "--properties", elsewhere, "--wait", user="tester")
    [case] = report["cases"]
    assert (len(case["rates"]), len(set(case["hosts"]))) == (12, 2)
    assert {"allocations", "hosts"} <= {finding["kind"] for finding in report["findings"]}


def test_an_oar_job_can_be_cancelled_while_it_waits(bed, folder):
    run = folder / "run"
    [job] = bed.json("submit", "toy_reg", *OAR, *TINY, "--directive=--hold", "--out", run, user="tester")[
        "jobs"
    ]
    assert job["state"] == "pending"
    bed.trainmark("cancel", run, user="tester")
    wait_for(lambda: state(bed, run)["state"] == "ended")
    assert not bed.json("report", run)["complete"]
