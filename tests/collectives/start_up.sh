#!/bin/sh
# start_up.sh FAULTS [mpi]: what a program refuses before it starts.
set -u
program=$1
failed=0

# refused WORDS VARIABLE=VALUE...
refused() {
  words=$1
  shift
  output=$(env "$@" "$program" none 0 2>&1)
  if [ $? -ne 1 ] || ! printf '%s' "$output" | grep -qF -- "$words"; then
    echo "$*: wanted status 1 and '$words', got: $output"
    failed=1
  fi
}

for name in RANKS TIMEOUT PIECE_BYTES SHARED_MEMORY CHECK_FINITE CHECK_REPLICAS; do
  for value in soon -1 '1 ' 1e99; do
    refused "TESSERA_$name: \"$value\"" "TESSERA_$name=$value"
  done
done
refused "TESSERA_FLIGHT_DIR: cannot write in /dev/null/x" TESSERA_FLIGHT_DIR=/dev/null/x

# Records that could not be written are not promised.
output=$(TMPDIR=/dev/null/x "$program" throws 0 2>&1)
if ! printf '%s' "$output" | grep -qF "records could not be written to /dev/null/x/"; then
  echo "wanted word of the lost records, got: $output"
  failed=1
fi

# In a shell that is the one task of a Slurm step, ranks are simulated, whatever --mpi was.
shell="SLURM_JOBID=7 SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEPID=0 SLURM_NODELIST=localhost
       SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0"
for plugin in "" "PMI_SIZE=1 PMI_RANK=0" "PMIX_RANK=0 PMIX_NAMESPACE=slurm.pmix.7.0"; do
  output=$(env $shell $plugin TMPDIR=/dev/null/x TESSERA_RANKS=3 "$program" throws 2 2>&1)
  if ! printf '%s' "$output" | grep -qF "rank 2: "; then
    echo "$plugin: wanted the failure of simulated rank 2, got: $output"
    failed=1
  fi
done

if [ $# -gt 1 ]; then
  alone=OMPI_MCA_ess_singleton_isolated=1
  refused "torchrun started 2 processes, but MPI sees a world of 1; start them with mpirun -n 2" \
    $alone TORCHELASTIC_RUN_ID=x RANK=0 WORLD_SIZE=2
  refused "srun started 4 processes" $alone SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=0
  refused "mpiexec started at least 3 processes, but MPI sees a world of 1" \
    $alone PMI_PORT=localhost:0 PMI_ID=0 MPI_LOCALNRANKS=3
  refused "mpiexec started at least 2 processes" $alone PMI_PORT=localhost:0 PMI_ID=1 MPI_LOCALNRANKS=1
  refused "mpiexec started 3 processes" $alone SLURM_STEP_NUM_TASKS=1 PMI_SIZE=3 PMI_RANK=0
fi
exit $failed
