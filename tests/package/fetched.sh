#!/usr/bin/env bash
# fetched.sh FOLDER PRESET: builds and runs a project that gets Tessera with FetchContent, from a
# local git repository of the tracked files as they are now. FOLDER is kept, so
# that the build in FOLDER/source can be used again. It does without the optional dependencies.
set -euo pipefail
root=$(readlink -f "$(dirname "$(readlink -f "$0")")/../..")
mkdir -p "$1"
cd "$1"
rm -rf origin source

mkdir origin
git -c safe.directory="$root" -C "$root" ls-files -z |
  tar -C "$root" --null --files-from=- --ignore-failed-read -c | tar -C origin -x
git -C origin init --quiet --initial-branch=main
git -C origin add --all
git -C origin -c user.name=Test -c user.email=test@example.org -c commit.gpgsign=false \
  commit --quiet --message=Snapshot

cp -r "$root/tests/package/consumer" source
cp "$root/CMakePresets.json" source
options=(-DTESSERA_GIT_URL="file://$PWD/origin" -DTESSERA_USE_CUDA=OFF -DTESSERA_USE_MPI=OFF
         -DTESSERA_USE_ONEDNN=OFF)
if command -v ccache >/dev/null; then
  sloppiness=pch_defines,time_macros,include_file_ctime,include_file_mtime
  options+=("-DCMAKE_CXX_COMPILER_LAUNCHER=env;CCACHE_SLOPPINESS=$sloppiness;ccache")
fi
cd source
cmake --preset "$2" "${options[@]}" >/dev/null
cmake --build --preset "$2" --target consumer generate
# OpenMP's locks are hidden from the thread sanitizer.
export OMP_THREAD_LIMIT=1 TESSERA_RANKS=2
build*/consumer | grep 'learned on 2 ranks'
build*/generate | grep 'counted on 2 ranks'
