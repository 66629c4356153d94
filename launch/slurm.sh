#!/usr/bin/env bash
# One process per GPU. Submit it from the checkout, which all nodes must see. See docs/pods.md.
#
#   sbatch --nodes=8 launch/slurm.sh --config=static
#
#SBATCH --job-name=cavia
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@600
#SBATCH --requeue
#SBATCH --open-mode=append

# JAX picks each task's GPU by its number on the node, so --gpus-per-task must not hide the rest.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" \
  .venv/bin/python launch/train.py --distributed "$@"
status=$?

# Near the time limit the trainer saves and exits with 143. The next job goes on from there.
# After 42, or another status from 127 up, a restart may cure the fault.
curable=$(((status == 42 || status >= 127) && ${SLURM_RESTART_COUNT:-0} < ${RESTARTS:-50}))
if ((status == 143 || curable)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
