#!/usr/bin/env bash
# An export takes the place of a model whole or not at all, and harms no other folder.
source "$(dirname "$0")/programs.sh"

for _ in {1..40}; do echo "thé quick brown fox"; done >text
rows=(--text text --batch 2 --length 24)
small=("${rows[@]}" --layers 1 --width 16 --hidden 16)
# contents DIR: the checksum of each file that a reader finds there.
contents() { (cd "$1" && find -L . -name '.tessera-*' -prune -o -type f -exec cksum {} + | sort); }
generate() { on_two tessera-generate "$@" --max-new-tokens 7; }

on_two tessera-train "${small[@]}" --heads 4 --steps 100 --lr 0.02 --export base >/dev/null
[[ $(generate base --prompt "thé quick") == " brown " ]] || fail "an export does not continue a text"
on_two tessera-train "${small[@]}" --heads 3 --steps 1 --export odd >/dev/null
grep -q '"mistral"' odd/config.json || fail "transformers refuses a Llama of width 16 with 3 heads"
generate odd --prompt th >/dev/null

mkdir base/additional_chat_templates
echo '{{ messages }}' | tee base/additional_chat_templates/tools.jinja >base/chat_template.jinja
before=$(contents base)
for folder in base absent; do
  ! on_two tessera-train "${small[@]}" --heads 2 --lr 1e30 --export $folder &>log || fail "no overflow"
  grep -q 'the loss is' log || fail "it stopped for another reason: $(<log)"
done
[[ $(contents base) == "$before" && ! -e absent ]] || fail "a run that stopped changed its export"

# A limit on the size of files stands for a full disk. A launcher needs large files itself.
if [[ ! $launcher ]]; then
  ! (trap '' XFSZ && ulimit -f 20 && on_two tessera-train "${small[@]}" --steps 1 --export base) &>log ||
    fail "the weights fitted the limit"
  grep -q 'model.safetensors: cannot write' log || fail "it failed otherwise: $(<log)"
  [[ $(contents base) == "$before" && $(ls -A base) != *.tessera-* ]] || fail "a failed export left traces"
fi

cp -al base hard
cp -as "$PWD/base" soft
for folder in hard soft; do
  on_two tessera-train "${rows[@]}" --init base --steps 1 --export $folder >/dev/null
  [[ $(contents base) == "$before" ]] || fail "exporting through $folder links changed the source"
  [[ $(diff -rq base $folder | cut -d' ' -f2) == base/model.safetensors ]] ||
    fail "more or less than the weights differs from the source: $(diff -rq base $folder)"
done

mkdir own
echo mine | tee own/vocab.json >own/config.json
kept=$(contents own)
! on_two tessera-train "${small[@]}" --steps 1 --export own &>log || fail "it took a folder of other files"
grep -q 'own/vocab.json: .*holds no model' log || fail "it stopped for another reason: $(<log)"
[[ $(contents own) == "$kept" ]] || fail "a refused export changed the folder"

echo mine >hard/README.md
on_two tessera-train "${small[@]}" --heads 2 --steps 1 --export hard --save hard >/dev/null 2>log
grep -q 'removed.*chat_template.jinja' log || fail "files went without a word: $(<log)"
[[ $(ls -A hard | xargs) == "README.md config.json data-1 index.json model.safetensors tokenizer.json tokenizer_config.json" ]] ||
  fail "the earlier model's files stayed, or others went: $(ls -A hard)"

if [[ $launcher ]] || ! strace -o /dev/null true 2>/dev/null; then exit 0; fi
rm -r soft/additional_chat_templates
replace=("$bin/tessera-train" "${small[@]}" --heads 2 --steps 1 --export)
"${replace[@]}" new >/dev/null
# Some file systems have no links.
links=?link,?linkat,?symlink,?symlinkat
cp -rL soft plain
strace -f -o /dev/null -e trace=$links -e inject=$links:error=EPERM "${replace[@]}" plain >/dev/null
diff -r new plain || fail "an export needs links"
strace -f -o /dev/null -e trace=$links -e inject=$links:error=EPERM \
  "${replace[@]}" plain --save hard &>/dev/null
"$bin/tessera-train" --resume hard/previous-1 &>/dev/null || fail "keeping a checkpoint needs links"

# A kill at each renaming in turn leaves the old model or the new one.
renames=?rename,?renameat,?renameat2
for ((count = 1; ; ++count)); do
  rm -rf killed && cp -r soft killed
  status=0
  { strace -f -o /dev/null -e trace=$renames -e inject=$renames:signal=KILL:when=$count \
    "${replace[@]}" killed; } &>/dev/null || status=$?
  now=$(contents killed)
  [[ $now == "$(contents soft)" || $now == "$(contents new)" ]] || fail "kill $count left a mix: $now"
  [[ $status -ne 0 ]] || break
  [[ $status -eq 137 ]] || fail "the status is $status"
  "${replace[@]}" killed >/dev/null
  diff -r new killed || fail "the export after kill $count is not clean"
done
[[ $count -gt 10 ]] || fail "only $count kills were tried"
