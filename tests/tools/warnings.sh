#!/usr/bin/env bash
# tessera-train keeps another run's checkpoint, and warns once of what a user may not intend.
source "$(dirname "$0")/programs.sh"

seq 100 >text
small=(--text text --layers 1 --width 16 --hidden 16 --heads 4 --kv-heads 4 --batch 2 --length 8 --steps 6)
losses() { grep -a '^step [0-9]* loss' "$@"; }

# warns COUNT PATTERN ARGS...
warns() {
  on_two tessera-train "${@:3}" >output 2>errors || fail "${*:3}: $(<errors)"
  [[ $(grep -c '^tessera-train: warning: ' errors) -eq $1 ]] || fail "${*:3}: not $1 warnings: $(<errors)"
  [[ $1 -eq 0 ]] || grep -Eq -- "$2" errors || fail "${*:3}: no warning matches $2: $(<errors)"
}

warns 0 '' "${small[@]}"
unbroken=$(losses output | tail -n +4)
warns 0 '' "${small[@]}" --save run --save-every 1 --stop-after 2
warns 0 '' --resume run --save ./run/ --stop-after 3
warns 2 "another run's checkpoint.*run/previous-1" "${small[@]}" --seed 1 --save run --save-every 2
warns 2 'resume run/previous-2' "${small[@]}" --seed 2 --save run --stop-after 1
[[ $(ls -A run | grep -v data- | xargs) == "index.json previous-1 previous-2" ]] || fail "$(ls -A run)"

warns 1 'will save nothing; add --save run/previous-1' --resume run/previous-1
[[ $(losses output) == "$unbroken" ]] || fail "the checkpoint that was kept does not resume"

cp text moved
warns 0 '' --resume run --text moved --stop-after 2
echo 101 >>moved
warns 1 'text is not the one that was saved.*moved' --resume run --stop-after 3
warns 1 'shape is not the one.*4/4 heads.*2/2 heads' --resume run --heads 2 --kv-heads 2 --stop-after 4

{ printf 'a\r\n\xe9' && cat text; } >latin
warns 1 'latin: .*not valid UTF-8 at byte 3' "${small[@]:2}" --text latin --export model
! on_two tessera-train --init model --length 8 --text latin 2>errors || fail "a tokenizer took Latin-1"
grep -q 'latin: .*not valid UTF-8 at byte 3' errors || fail "the message is: $(<errors)"
