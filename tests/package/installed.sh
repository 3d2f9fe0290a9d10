#!/usr/bin/env bash
# installed.sh BUILD_DIR COMPILER [LAUNCHER]: makes the Debian package and unpacks it, or without
# dpkg installs, and then builds and runs a project outside the checkout against that.
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

if command -v dpkg-shlibdeps >/dev/null && command -v file >/dev/null; then
  cpack --config "$1/CPackConfig.cmake" -B package >/dev/null
  dpkg-deb --extract package/libtessera-dev_*.deb root
else
  cmake --install "$1" --prefix root/usr >/dev/null
fi
if find root/usr/include/tessera -mindepth 3 | grep -v '/models/text/[^/]*\.h$'; then
  echo "internal headers are installed"
  exit 1
fi
# A user's own copies of Eigen's functions are compiled for other alignments.
if nm -C $(find root -name 'libtessera.*' -type f) 2>/dev/null | grep -E ' [TWVu] .*\bEigen::'; then
  echo "the library shares Eigen's symbols with its users"
  exit 1
fi
root/usr/bin/tessera-diagnose --help >/dev/null
root/usr/bin/tessera-run -- true
root/usr/bin/tessera-plan --help >/dev/null

cp -r "$here/consumer" source
cp "$1/tests/docs/language-models.cpp" source/fine_tune.cpp
cmake -S source -B build -G Ninja -DCMAKE_PREFIX_PATH="$scratch/root/usr" -DCMAKE_CXX_COMPILER="$2" >/dev/null
cmake --build build
launcher=(env TESSERA_RANKS=2)
[[ ! ${3-} ]] || launcher=("$here/../support/mpirun" "$3" 2)
"${launcher[@]}" build/consumer | grep 'learned on 2 ranks'
"${launcher[@]}" build/generate | grep 'counted on 2 ranks'

# The manual's program teaches a new model one sentence.
root/usr/bin/tessera-train --steps 1 --layers 1 --width 32 --hidden 64 --heads 4 --length 128 --export base >/dev/null
echo '{"text": "the quick brown fox jumps over the lazy dog"}' >rows.jsonl
"${launcher[@]}" build/fine-tune base rows.jsonl tuned
loss_of() { root/usr/bin/tessera-train --init "$1" --eval rows.jsonl | sed -nE 's/^eval.* loss ([0-9.]+),.*/\1/p'; }
awk -v before="$(loss_of base)" -v after="$(loss_of tuned)" 'BEGIN { exit !(after > 0 && after < before - 0.2) }'
root/usr/bin/tessera-generate tuned --prompt the >/dev/null
