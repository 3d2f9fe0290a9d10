# For scripts to source, with a launcher as their first argument. It makes two hosts that talk over
# TCP, as network namespaces that go when the script ends. Status 77 means that it was skipped.
set -eu
launcher=$1
shift

skip() {
  echo "skipped, since $1"
  exit 77
}
for tool in ip unshare hostname; do
  command -v "$tool" >/dev/null || skip "$tool is not installed"
done
"$launcher" --version 2>&1 | grep -Eq 'Open MPI|OpenRTE' || skip "the launcher is not Open MPI's"

folder=$(mktemp -d)
name=tessera-$$-${folder##*.}
clean_up() {
  for host in 1 2; do
    ip netns pids "$name-$host" 2>/dev/null | xargs -r kill -9 || true
    ip netns del "$name-$host" 2>/dev/null || true
  done
  rm -rf "$folder"
}
trap clean_up EXIT
trap 'exit 1' HUP INT TERM

for host in 1 2; do
  ip netns add "$name-$host" || skip "it may not make network namespaces; run it as root"
done
unshare --uts true || skip "it may not give the hosts their own names"
ip link add eth0 netns "$name-1" type veth peer name eth0 netns "$name-2" ||
  skip "the kernel has no veth links"
for host in 1 2; do
  ip -n "$name-$host" addr add "10.77.0.$host/24" dev eth0
  ip -n "$name-$host" link set eth0 up
  ip -n "$name-$host" link set lo up
done

# Stands in for ssh. Each host needs its own name, which shared-memory segments are called after.
cat >"$folder/agent" <<END
#!/bin/sh
host=\${1##*.}
shift
exec ip netns exec "$name-\$host" unshare --uts sh -c "hostname tessera-host\$host; \$*"
END
chmod +x "$folder/agent"

export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
export TESSERA_TIMEOUT="${TESSERA_TIMEOUT:-120}" TMPDIR="$folder"

# on_hosts COMMAND...: runs it with so many ranks on the first host and on the second.
ranks_on_hosts=${RANKS_ON_HOSTS:-2+2}
on_hosts() {
  ip netns exec "$name-1" "$launcher" --timeout "${MPIEXEC_TIMEOUT:-600}" --bind-to none \
    --mca mpi_yield_when_idle 1 --mca plm_rsh_agent "$folder/agent" --mca btl self,vader,tcp \
    --mca oob_tcp_if_include 10.77.0.0/24 --mca btl_tcp_if_include 10.77.0.0/24 \
    -x TESSERA_TIMEOUT -x TMPDIR -H "10.77.0.1:${ranks_on_hosts%+*},10.77.0.2:${ranks_on_hosts#*+}" \
    -n $(($ranks_on_hosts)) "$@"
}

# Starting a job takes a few kilobytes.
bytes_crossed() { ip netns exec "$name-2" cat /sys/class/net/eth0/statistics/rx_bytes; }
