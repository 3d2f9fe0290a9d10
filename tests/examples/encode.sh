#!/usr/bin/env bash
# tessera-encode on random weights: every mesh gives what plain ops give on one rank.
source "$(dirname "$0")/../tools/programs.sh"

mkdir bert t5
cat >bert/config.json <<'END'
{"model_type": "bert", "vocab_size": 50, "max_position_embeddings": 16, "num_hidden_layers": 2,
 "hidden_size": 16, "num_attention_heads": 4, "intermediate_size": 20}
END
cat >t5/config.json <<'END'
{"model_type": "t5", "vocab_size": 50, "num_layers": 2, "d_model": 16, "num_heads": 8, "d_kv": 4,
 "d_ff": 20, "relative_attention_num_buckets": 8, "relative_attention_max_distance": 8}
END
ids="3 1 4 15 9 26 5 35 8 9 7, 2 7 18, 41 42 13 5 6 23 7"

encode() { "$bin/tessera-encode" "$@" --random-weights 2>/dev/null | tr ' ' '\n'; }
# Whether two files have the same $1 numbers.
agree() {
  paste found wanted |
    awk -v count="$1" 'NF == 2 && !/n/ && ($1 - $2) ^ 2 < 1e-9 { ++good } END { exit good != count }'
}

for model in bert t5; do
  encode $model --ids "$ids" --composed >wanted
  for mesh in tp=1 cp=2,tp=3 dp=2,cp=3; do
    encode $model --ids "$ids" --mesh $mesh >found
    agree 48 || fail "$model differs on $mesh"
  done
  sed -n 17,32p found >wanted
  encode $model --ids "2 7 18" >found
  agree 16 || fail "padding changes a row of $model"
done

refused() {
  ! "$bin/tessera-encode" bert --random-weights "${@:2}" 2>error && grep -q -- "$1" error ||
    fail "${*:2} gives: $(cat error)"
}
refused "'hello'" --ids "hello world"
refused "row 2 of --ids is empty" --ids "1 2,"
refused "17 tokens.*16 positions" --ids "$(seq 17)"
refused "50" --ids "1 50"
refused "use dp, cp and tp" --ids 1 --mesh pp=2
