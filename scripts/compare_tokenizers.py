#!/usr/bin/env python3
"""Compares Tessera's tokenizer with the `tokenizers` package: the ids, and their decoded text.

It tries every class of patterns, Digits and NFC on all code points, and then whole tokenizers on
each code point in several contexts and on mixed texts. Those are the given files, or else the
pipeline of each family with a small vocabulary. Build the target tessera-tokenize first. The exit
status is 1 if anything differs.
"""

import argparse
import io
import itertools
import json
import random
import subprocess
import sys
import tempfile
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, pre_tokenizers

Json = dict[str, Any]

ROOT = Path(__file__).resolve().parent.parent
ALL = [chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000]
SECOND_LETTERS = {"L": "ultmo", "M": "nce", "N": "dlo", "P": "cdseifo", "S": "mcko", "Z": "slp"}
CLASSES = [r"\s", r"\d"] + [
    rf"\p{{{first}{second}}}"
    for first, rest in (SECOND_LETTERS | {"C": "cfon"}).items()
    for second in ["", *rest]
]
CONTEXTS = "a{0}A {0}1{0}'{0}\n"
FRAGMENTS = [
    *[" ", " ", "  ", "     ", "\t", "\n", "\n\n", "\r\n", "\u00a0", "\u3000", "\u180e", "\0"],
    *["a", "the", "The", "HTTPServer", "'s", "'LL", "'ſ", "'", "1", "12345", "²", "٣", "/", "!?"],
    *["é", "e\u0301", "\u0323", "\u212b", "한", "\u1112\u1161", "\u11a7", "ǅ", "日本語", "हिन्दी"],
    *["🩷", "👩‍🚀", "▁", "<", ">", "<0x41>", "\ufeff"],
]

CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
GPT2_WORDS = BYTES | {"use_regex": True}
NFC = {"type": "NFC"}
MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}


def plain_words(digits: str) -> str:
    return rf"{CONTRACTIONS}|{LEAD}\p{{L}}+|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"


def cased_words(ending: str, digits: str) -> str:
    words = f"{LEAD}{UPPER}*{LOWER}+{ending}|{LEAD}{UPPER}+{LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"


def in_turn(*steps: Json) -> Json:
    return {"type": "Sequence", "pretokenizers": steps}


def split(pattern: str, only_matches: bool = False) -> Json:
    behavior = "Removed" if only_matches else "Isolated"
    step = {"pattern": {"Regex": pattern}, "behavior": behavior, "invert": only_matches}
    return in_turn({"type": "Split"} | step, BYTES)


def digits(individual: bool, then: Json) -> Json:
    return in_turn({"type": "Digits", "individual_digits": individual}, then)


def added(content: str, **flags: bool) -> Json:
    names = ["single_word", "lstrip", "rstrip", "normalized", "special"]
    return {"id": 0, "content": content} | dict.fromkeys(names, False) | flags


def build(model: Json, parts: Json, tokens: Iterable[Json] = (), start: bool = False) -> Json:
    """Numbers the vocabulary and the added tokens. With `start`, every text begins with <s>."""
    spelled = dict.fromkeys([*model["vocab"], *map("".join, model["merges"])])
    vocab = {token: at for at, token in enumerate(spelled)}
    every = [added("<s>", special=True), *tokens]
    file = parts | {"model": model | {"type": "BPE", "vocab": vocab}}
    file["added_tokens"] = [each | {"id": len(vocab) + at} for at, each in enumerate(every)]
    if start:
        items = [
            {"SpecialToken": {"id": "<s>", "type_id": 0}},
            {"Sequence": {"id": "A", "type_id": 0}},
        ]
        special = {"<s>": {"id": "<s>", "ids": [len(vocab)], "tokens": ["<s>"]}}
        template = {"single": items, "pair": items, "special_tokens": special}
        file["post_processor"] = {"type": "TemplateProcessing"} | template
    return file


def random_merges(letters: list[str], common: str) -> list[tuple[str, str]]:
    """Every letter merges with the common ones, so that a wrong cut changes the ids."""
    dice = random.Random(0)
    pairs = sorted({*itertools.product(letters, common), *itertools.product(common, letters)})
    dice.shuffle(pairs)
    twos = [a + b for a, b in pairs if a in common and b in common]
    return pairs + dice.sample(list(itertools.product(twos, [*common, *twos])), 2000)


def on_bytes(cut: Json, normalizer: Json | None = None, whole: bool = False, **rest: Any) -> Json:
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    model = {
        "vocab": letters,
        "merges": random_merges(letters, "aAeths1'ĠĊ/"),
        "ignore_merges": whole,
    }
    return build(model, {"normalizer": normalizer, "pre_tokenizer": cut, "decoder": BYTES}, **rest)


def on_characters(cut: Json | None, normalizer: Json | None, **rest: Any) -> Json:
    letters = [*map(chr, range(0x21, 0x7F)), *"▁\né日本"]
    vocab = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *letters]
    options = {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True}
    model = {"vocab": vocab, "merges": random_merges(letters, "aAeths1'▁\n")} | options
    unmark = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    decoder = {"type": "Sequence", "decoders": [unmark, {"type": "ByteFallback"}, {"type": "Fuse"}]}
    return build(
        model, {"normalizer": normalizer, "pre_tokenizer": cut, "decoder": decoder}, **rest
    )


def families() -> dict[str, Json]:
    prepend = {
        "type": "Sequence",
        "normalizers": [{"type": "Prepend", "prepend": "▁"}, MARK_SPACES],
    }
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    after_space = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious"}
    spaces = [added(" " * count, normalized=True) for count in range(2, 6)]
    runs = [added(letter * count) for letter in "▁\n\t" for count in range(3, 6)]
    turns = [added("<|user|>", rstrip=True), added("<|end|>", rstrip=True)]
    o200k = cased_words(CONTRACTIONS + "?", r"\p{N}{1,3}")
    return {
        "gpt2": on_bytes(GPT2_WORDS),
        "pythia": on_bytes(GPT2_WORDS, NFC, tokens=spaces),
        "smollm2": on_bytes(digits(True, GPT2_WORDS)),
        "llama3": on_bytes(split(plain_words(r"\p{N}{1,3}")), whole=True, start=True),
        "qwen": on_bytes(split(plain_words(r"\p{N}")), NFC),
        "nemo": on_bytes(split(cased_words("", r"\p{N}")), whole=True, start=True),
        "phi4": on_bytes(split(o200k, only_matches=True), tokens=turns),
        "llama2": on_characters(None, prepend, tokens=[added("</s>", normalized=True)], start=True),
        "phi3": on_characters(None, prepend, tokens=turns),
        "mistral": on_characters(metaspace, None, tokens=[added("[INST]")], start=True),
        "gemma": on_characters(
            after_space | {"invert": False}, MARK_SPACES, tokens=runs, start=True
        ),
    }


def joined(pieces: Iterable[str]) -> Iterator[str]:
    rest = iter(pieces)
    while text := "".join(itertools.islice(rest, 256)):
        yield text


def mixed_texts(file: Json, count: int) -> Iterator[str]:
    dice = random.Random(1)
    tokens = [each["content"] for each in file["added_tokens"]]
    for _ in range(count):
        kinds = dice.choices([FRAGMENTS, tokens, ALL], [16, 2, 1], k=dice.randrange(24))
        yield "".join(map(dice.choice, kinds))


def nfc_probes() -> Iterator[str]:
    """Each character alone and between marks, then decomposed, and then in random company."""
    yield from (f"{each}a\u0345{each}\u0334" for each in ALL)
    parts = [form for each in ALL if (form := unicodedata.normalize("NFD", each)) != each]
    yield from (f"{form}\u11a7" for form in parts)
    short = [form for form in parts if not "\u1100" <= form <= "\u1200"] + parts[::50]
    marks = [each for each in ALL if unicodedata.combining(each)] + [form[-1] for form in short]
    dice = random.Random(2)
    for _ in range(100_000):
        yield dice.choice(short) + "".join(dice.choices(marks, k=dice.randrange(4)))


def compare(program: Path, name: str, file: Json, texts: Iterable[str]) -> int:
    """Prints and returns how many of the texts differ."""
    texts = list(texts)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "tokenizer.json"
        path.write_text(json.dumps(file))
        reference = Tokenizer.from_file(str(path))
        asked = b"".join(b"%d\n%s" % (len(text), text) for text in map(str.encode, texts))
        run = subprocess.run([program, path], input=asked, stdout=subprocess.PIPE, check=True)
    reference.no_truncation()
    reference.no_padding()
    answers = io.BytesIO(run.stdout)
    wrong = []
    for text in texts:
        ids = list(map(int, answers.readline().split()))
        decoded = answers.read(int(answers.readline())).decode(errors="replace")
        same = ids == reference.encode_batch_fast([text])[0].ids
        # Tessera decodes within a text, where no leading space is stripped. Short texts suffice.
        if same and len(text) < 200:
            expected = reference.decode(ids, skip_special_tokens=False)
            strips = "Strip" in json.dumps(file["decoder"])
            same = expected == (decoded.removeprefix(" ") if strips else decoded)
        if not same:
            wrong.append(text)
    shortest = f", such as {min(wrong, key=len)[:60]!a}" if wrong else ""
    print(f"{name}: {len(wrong)} of {len(texts)} texts differ{shortest}", flush=True)
    return len(wrong)


def compare_steps(program: Path) -> int:
    everything = list(joined(ALL))
    wrong = sum(
        compare(program, name, on_bytes(split(name + "+", only_matches=True)), everything)
        for name in CLASSES
    )
    between = joined(f"{each}1" for each in ALL)
    wrong += compare(program, "Digits", on_bytes(digits(False, BYTES)), between)
    return wrong + compare(program, "NFC", on_bytes(BYTES, NFC), joined(nfc_probes()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", help="a tokenizer.json, a family, or 'steps'")
    parser.add_argument("--program", type=Path, default=ROOT / "build/bin/tessera-tokenize")
    parser.add_argument("--every", type=int, default=1, help="put every Nth code point in contexts")
    parser.add_argument("--mixed", type=int, default=3000, help="the number of mixed texts")
    flags = parser.parse_args()
    known = families()
    wrong = 0
    for name in flags.files or ["steps", *known]:
        if name == "steps":
            wrong += compare_steps(flags.program)
            continue
        file = known.get(name) or json.loads(Path(name).read_bytes())
        contexts = joined(map(CONTEXTS.format, ALL[:: flags.every]))
        wrong += compare(flags.program, name, file, [*contexts, *mixed_texts(file, flags.mixed)])
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
