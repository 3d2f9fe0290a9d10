#!/bin/sh
# two_hosts.sh LAUNCHER COMMAND...: runs COMMAND on two hosts, with 2+2 ranks or RANKS_ON_HOSTS.
. "$(dirname "$0")/hosts.sh"

on_hosts "$@"
echo "$(bytes_crossed) bytes reached the second host"
[ "$(bytes_crossed)" -gt 1000000 ]
