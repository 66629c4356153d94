#!/usr/bin/env bash
# Builds an image of the last commit, and trains with it on a GKE cluster that XPK made.
# See docs/pods.md.
#
#   CAVIA_ROOT=gs://BUCKET CLUSTER=NAME ZONE=ZONE IMAGE=REPOSITORY:TAG WORKLOAD=static \
#     TPU_TYPE=v5p-128 [SLICES=1] [RESTARTS=50] launch/xpk.sh --config=static
set -euo pipefail
cd "$(dirname "$0")/.."
: "${CLUSTER:?}" "${ZONE:?}" "${IMAGE:?}" "${WORKLOAD:?}" "${TPU_TYPE:?}"

git archive HEAD | docker build --platform=linux/amd64 --file=launch/Dockerfile --tag="$IMAGE" -
docker push "$IMAGE"

# With exec, the SIGTERM of a preemption reaches the trainer and not a shell around it.
xpk workload create --cluster="$CLUSTER" --zone="$ZONE" --workload="$WORKLOAD" \
  --tpu-type="$TPU_TYPE" --num-slices="${SLICES:-1}" --docker-image="$IMAGE" \
  --max-restarts="${RESTARTS:-50}" --termination-grace-period-seconds=300 \
  ${CAVIA_ROOT:+--env="CAVIA_ROOT=$CAVIA_ROOT"} \
  --command="exec$(printf ' %q' python launch/train.py --distributed "$@")"
