#!/bin/sh
# expect_fault.sh PATTERN COMMAND...: passes if the job ends with status 1, and tessera-faults has
# printed one message, which matches PATTERN. A launcher's timeout gives another status.
pattern=$1
shift
output=$("$@" 2>&1)
status=$?
printf '%s\n' "$output"
messages=$(printf '%s\n' "$output" | grep '^tessera-faults: ')

refuse() {
  echo "expect_fault: $1" >&2
  exit 1
}
[ "$status" -eq 1 ] || refuse "the status is $status, not 1"
[ "$(printf '%s\n' "$messages" | grep -c .)" -eq 1 ] || refuse "there is not exactly one message"
printf '%s\n' "$messages" | grep -Eq -- "$pattern" || refuse "the message does not match: $pattern"
