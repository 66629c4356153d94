#!/usr/bin/env bash
# Trains the last commit on a TPU queued resource, and watches over the run until it ends.
# It makes the resource if there is none, and again after a preemption. See docs/pods.md.
#
#   CAVIA_ROOT=gs://BUCKET TPU=NAME ZONE=ZONE TPU_TYPE=v5p-128 RUNTIME=v2-alpha-tpuv5 \
#     [SLICES=1] [CREATE_FLAGS=--spot] [RESTARTS=50] launch/tpu_vm.sh --config=static
set -euo pipefail
cd "$(dirname "$0")/.."
: "${TPU:?}" "${ZONE:?}"

# With the commit in its name, an archive from an earlier run cannot pass for this one.
commit=$(git rev-parse HEAD)
archive=$(mktemp -d)/cavia-$commit.tar
git archive --prefix=cavia/ --output="$archive" "$commit"
trainer=$(printf ' %q' env "CAVIA_ROOT=${CAVIA_ROOT:-}" .venv/bin/python launch/train.py \
  --distributed "$@")

queued() { gcloud alpha compute tpus queued-resources "$@" --zone="$ZONE" --quiet; }
everywhere() { queued "$@" --node=all --worker=all; }

# If the SSH agent has keys but not gcloud's, scp only warns, copies nothing and exits with 0.
check_ssh_agent() {
  local key_file=~/.ssh/google_compute_engine agent_keys fingerprint
  agent_keys=$(ssh-add -l 2>/dev/null) || return 0
  fingerprint=$(ssh-keygen -lf "$key_file" 2>/dev/null | cut -d' ' -f2) || fingerprint=missing
  if [[ $agent_keys != *" $fingerprint "* ]]; then
    echo "The SSH agent lacks gcloud's key. Run: ssh-add $key_file" \
      "(gcloud compute config-ssh creates that file)" >&2
    exit 1
  fi
}

create() {
  check_ssh_agent
  local flags=(--accelerator-type="${TPU_TYPE:?}" --runtime-version="${RUNTIME:?}")
  if ((${SLICES:-1} > 1)); then flags+=(--node-count="$SLICES"); else flags+=(--node-id="$TPU"); fi
  # Without this flag, maintenance stops a host with no SIGTERM first.
  case $TPU_TYPE in v4-* | v5litepod-*) flags+=(--autocheckpoint-enabled) ;; esac
  # shellcheck disable=SC2086 # it is a list of flags
  queued create "$TPU" "${flags[@]}" ${CREATE_FLAGS:-}
}

start() {
  queued ssh "$TPU" --command="rm --force ~/cavia.status" &&
    everywhere scp "$archive" "$TPU:" &&
    # uv brings a Python that is new enough.
    everywhere ssh "$TPU" --command="
      tar --extract --file=cavia-$commit.tar && cd cavia && python3 -m pip install --user uv &&
      python3 -m uv venv --allow-existing --python 3.12 &&
      python3 -m uv pip install --python .venv --editable '.[tpu,gcs]' && echo $commit >.commit" &&
    # The lock tells that the trainer is running, and the file how it ended.
    everywhere ssh "$TPU" --command="
      cd cavia && grep --quiet $commit .commit || exit
      nohup flock ~/cavia.lock sh -c '\"\$@\"; echo \$? >~/cavia.status' - $trainer \
        >>~/train.log 2>&1 </dev/null &"
}

# The first host's exit status; 137 if it left none; nothing while it trains or does not answer.
ending() {
  queued ssh "$TPU" --command="
    flock --nonblock ~/cavia.lock sh -c 'echo status \$(cat ~/cavia.status || echo 137)' || true
  " 2>/dev/null | sed -n 's/^status //p' || true
}

check_ssh_agent
starts=0
failed_starts=0
while true; do
  state=$(queued list --filter="name ~ /$TPU\$" --format="value(state.state)") || state=UNKNOWN
  case $state in
    "")
      create
      failed_starts=0
      ;;
    SUSPENDED) queued delete "$TPU" || true ;; # preempted: its machines are gone for good
    FAILED)
      echo "$TPU has failed. See why: gcloud compute tpus queued-resources describe $TPU" >&2
      exit 1
      ;;
    ACTIVE)
      if status=$(ending) && [[ $status ]]; then
        # The trainer exits with 42, or from 127 up, where a restart may cure the fault.
        if ((starts > 0 && (status != 42 && status < 127 || starts > ${RESTARTS:-50}))); then
          echo "The trainer exited with $status; see ~/train.log. $TPU is billed until deleted."
          exit "$status"
        fi
        if ((failed_starts == 3)); then
          echo "Giving up after $failed_starts failed starts. $TPU is billed until deleted." >&2
          exit 1
        fi
        starts=$((starts + 1))
        if start; then
          failed_starts=0
        else
          failed_starts=$((failed_starts + 1))
          echo "Could not start commit $commit on every host." >&2
        fi
      fi
      ;;
  esac
  sleep "${POLL_SECONDS:-60}"
done
