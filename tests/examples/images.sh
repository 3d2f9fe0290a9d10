#!/usr/bin/env bash
# The flow solver is right, and a small ResNet says the same of its picture however that is cut.
set -euo pipefail
bin=$1
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"$bin/tessera-flow" flow.png | tee flow.txt
awk -F': ' '{ ++lines } !($2 + 0 < (/one rank/ ? 1e-12 : 1e-6)) || /nan/ { bad = 1 } END { exit bad || lines != 3 }' flow.txt

cat >config.json <<'JSON'
{"layer_type": "bottleneck", "embedding_size": 4, "hidden_sizes": [8, 16], "depths": [2, 1],
 "id2label": {"0": "a", "1": "b", "2": "c", "3": "d"}}
JSON
classify() { "$bin/tessera-classify" . flow.png --random-weights --size 37 "$@"; }
classify --picture one.png | tee one.txt
TESSERA_RANKS=3 classify | diff - one.txt
TESSERA_RANKS=4 classify --columns 2 | diff - one.txt
[[ -s one.png && -s seen.png ]]
if "$bin/tessera-classify" . config.json --random-weights 2>error.txt; then exit 1; fi
grep -q 'give a PNG or JPEG' error.txt
