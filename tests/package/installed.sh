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
if find root/usr/include/tessera -mindepth 3 | grep .; then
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
cmake -S source -B build -G Ninja -DCMAKE_PREFIX_PATH="$scratch/root/usr" -DCMAKE_CXX_COMPILER="$2" >/dev/null
cmake --build build
if [[ ${3-} ]]; then
  "$here/../support/mpirun" "$3" 2 build/consumer
else
  TESSERA_RANKS=2 build/consumer
fi | grep 'learned on 2 ranks'
