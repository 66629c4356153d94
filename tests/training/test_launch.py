"""The launch scripts, against fake cloud commands that record their arguments."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from cavia_jax.cli.train import PREEMPTED_EXIT_CODE, RETRY_EXIT_CODE

LAUNCH = Path(__file__).parents[2] / "launch"
FLAGS = ["--config=static", "--config.sources={'a': 1, 'b c': 2}"]
NAMES = ("TPU", "ZONE", "CLUSTER", "IMAGE", "WORKLOAD", "TPU_TYPE", "CAVIA_ROOT")
SLURM = ("SLURM_CPUS_PER_TASK", "SLURM_JOB_ID")


def run_launch_script(script, tools, srun_status=0):
    """Returns the exit status of `script`, and the arguments of each fake tool's last call."""
    for tool in ("git", "docker", "xpk", "srun", "scontrol"):
        status = srun_status if tool == "srun" else 0
        (tools / tool).write_text(f'#!/bin/sh\nprintf "%s\\0" "$@" >"$0.words"\nexit {status}\n')
        (tools / tool).chmod(0o755)
    env = dict.fromkeys(NAMES + SLURM, "7")
    env |= {"PATH": f"{tools}:{os.environ['PATH']}", "TMPDIR": str(tools)}
    status = subprocess.run(["bash", LAUNCH / script, *FLAGS], env=env).returncode
    return status, {f.stem: f.read_text().split("\0")[:-1] for f in tools.glob("*.words")}


def test_xpk_forwards_flags_and_root(tmp_path):
    status, calls = run_launch_script("xpk.sh", tmp_path)
    arguments = shlex.split(calls["xpk"][-1].removeprefix("--command="))
    assert status == 0
    assert arguments[arguments.index("launch/train.py") + 1 :] == ["--distributed", *FLAGS]
    assert "--env=CAVIA_ROOT=7" in calls["xpk"]


@pytest.mark.parametrize("ending", [0, 1, RETRY_EXIT_CODE, 134, PREEMPTED_EXIT_CODE])
def test_slurm_requeues_only_retryable_exit_codes(ending, tmp_path):
    status, calls = run_launch_script("slurm.sh", tmp_path, ending)
    assert (status, calls["srun"][-3:]) == (ending, ["--distributed", *FLAGS])
    assert calls.get("scontrol") == (["requeue", "7"] if ending > 1 else None)


# One queued resource, whose host is the directory $HOME. It runs the commands that it is sent.
GCLOUD = r"""#!/bin/bash
shift 4
cd "$TMPDIR"
case $1 in
  list) cat state ;;
  create) echo "$*" >>history; echo ACTIVE >state; cp -r machine "$HOME" ;;
  delete) echo delete >>history; : >state; rm -r "$HOME" ;;
  scp) [[ $SKIP == scp ]] || cp "$2" "$HOME" ;;
  ssh)
    [[ $SKIP == install && $3 == *"pip install"* ]] && exit
    cd "$HOME"; bash -c "${3#--command=}"$'\n'wait ;;
esac
"""
GIT = r"""#!/bin/bash
case $1 in
  rev-parse) echo "${COMMIT:-c0ffee}" ;;
  archive) tar --create --file="${3#--output=}" --directory="$TMPDIR/machine" cavia ;;
esac
"""
SSH_TOOLS = {
    "ssh-keygen": "#!/bin/sh\necho 3072 SHA256:gcloud user\n",
    "ssh-add": '#!/bin/sh\n[ "$AGENT_KEY" ] && echo "3072 SHA256:$AGENT_KEY user"\n',
}
# The trainer records its arguments, and ends with the next outcome in the list.
PYTHON = r"""#!/bin/bash
cd "$TMPDIR"
printf '%s\0' "$CAVIA_ROOT" "$@" >words
outcome=$(head -1 outcomes); sed -i 1d outcomes; echo "train $outcome" >>history
case $outcome in
  preempted) echo SUSPENDED >state; exit 1 ;;
  rebooted) kill -KILL $PPID ;;
  *) exit "$outcome" ;;
esac
"""


def run_tpu_vm_script(directory, outcomes, state="", **settings):
    """Returns the exit status of tpu_vm.sh, and the history of the fake TPU and trainer."""
    scripts = {"git": GIT, "gcloud": GCLOUD, "python3": "#!/bin/sh\n", **SSH_TOOLS}
    scripts["machine/cavia/.venv/bin/python"] = PYTHON
    records = {"outcomes": "\n".join(outcomes), "state": state, "history": ""}
    for name, text in (scripts | records).items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)
        (directory / name).chmod(0o755)
    env = {
        "PATH": f"{directory}:{os.environ['PATH']}",
        "TMPDIR": directory,
        "HOME": directory / "host",
    }
    env |= dict.fromkeys((*NAMES, "RUNTIME"), "7") | {"POLL_SECONDS": "0"} | settings
    # Never the real one.
    assert shutil.which("gcloud", path=env["PATH"]) == str(directory / "gcloud")
    process = subprocess.run(["bash", LAUNCH / "tpu_vm.sh", *FLAGS], env=env, timeout=300)
    return process.returncode, (directory / "history").read_text().splitlines()


def test_preempted_tpu_is_recreated_and_resumed(tmp_path):
    outcomes = ["42", "preempted", "rebooted", "143", "0"]
    status, history = run_tpu_vm_script(
        tmp_path, outcomes, TPU_TYPE="v5litepod-256", CREATE_FLAGS="--spot"
    )
    assert status == 0
    verbs = [line.split()[0] for line in history]
    assert verbs == ["create", "train", "train", "delete", "create", "train", "train", "train"]
    assert "--autocheckpoint-enabled --spot" in history[0]
    arguments = (tmp_path / "words").read_text().split("\0")[:-1]
    assert arguments == ["7", "launch/train.py", "--distributed", *FLAGS]


@pytest.mark.parametrize(
    ("outcomes", "status", "starts"), [(["1", "0"], 1, 1), (["42"] * 9, 42, 3)]
)
def test_tpu_run_stops_on_fatal_error_or_restart_limit(tmp_path, outcomes, status, starts):
    actual_status, history = run_tpu_vm_script(tmp_path, outcomes, RESTARTS="2")
    assert (actual_status, len(history)) == (status, 1 + starts)


@pytest.mark.parametrize(
    ("agent_key", "status", "verbs"), [("other", 1, []), ("gcloud", 0, ["create", "train"])]
)
def test_tpu_is_created_only_if_ssh_agent_has_gcloud_key(tmp_path, capfd, agent_key, status, verbs):
    actual_status, history = run_tpu_vm_script(tmp_path, ["0"], AGENT_KEY=agent_key)
    assert (actual_status, [line.split()[0] for line in history]) == (status, verbs)
    assert ("Run: ssh-add" in capfd.readouterr().err) == bool(status)


@pytest.mark.parametrize("skipped_command", ["scp", "install"])
def test_host_that_gcloud_skips_never_trains_old_commit(tmp_path, capfd, skipped_command):
    assert run_tpu_vm_script(tmp_path, ["0"], COMMIT="aaaa")[0] == 0
    outcome = run_tpu_vm_script(tmp_path, ["0"], "ACTIVE", COMMIT="bbbb", SKIP=skipped_command)
    assert outcome == (1, [])
    errors = capfd.readouterr().err
    assert errors.count("Could not start commit bbbb") == 3
    assert "billed until deleted" in errors


# What macOS lacks, with its bash 3.2 and BSD tools.
NON_PORTABLE_SYNTAX = {
    "parameter transformation": r"\$\{[^}]*@[A-Za-z]\}",
    "case conversion": r"\$\{\w+(\[.\])?[,^]",
    "negative index": r"\$\{\w+\[-\d",
    "declaration flag": r"\b(declare|local) -\w*[Aglnu]",
    "builtin": r"\b(mapfile|readarray|coproc|wait -n)\b|\[\[ -v ",
    "operator": r"&>>|\|&|;&",
    "GNU option": r"\b(mktemp|sed|cut|dirname) --",
}


@pytest.mark.parametrize("script", ["tpu_vm.sh", "xpk.sh"])
def test_workstation_scripts_avoid_syntax_that_macos_lacks(script):
    text = (LAUNCH / script).read_text()
    assert [name for name, pattern in NON_PORTABLE_SYNTAX.items() if re.search(pattern, text)] == []
