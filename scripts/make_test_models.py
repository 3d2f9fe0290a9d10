#!/usr/bin/env python3
"""Writes the tiny random checkpoints under tests/examples/data/, with transformers' answers.

Each folder is what `save_pretrained` makes, and beside it lies reference.safetensors: a prompt
(`input_ids`), its float32 `logits`, and the `greedy` tokens that follow it.
"""

import argparse
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, GPT2Config, LlamaConfig

PROMPT_LENGTH = 7
NEW_TOKENS = 16
NO_SPECIAL_TOKENS = {"bos_token_id": None, "eos_token_id": None}


@dataclass
class Recipe:
    config: transformers.PretrainedConfig
    dtype: torch.dtype
    # Saves the model without its head, so that the names lack their prefix.
    bare: bool = False
    file_size: str = "1GB"


def recipes() -> dict[str, Recipe]:
    gpt2 = {"n_positions": 24, **NO_SPECIAL_TOKENS}
    llama = {"max_position_embeddings": 24, "num_hidden_layers": 2, **NO_SPECIAL_TOKENS}
    return {
        "gpt2": Recipe(
            GPT2Config(vocab_size=37, n_embd=12, n_head=3, n_layer=2, n_inner=19, **gpt2),
            torch.float32,
        ),
        "gpt2-bare": Recipe(
            GPT2Config(
                vocab_size=23,
                n_embd=8,
                n_head=2,
                n_layer=1,
                activation_function="gelu",
                layer_norm_epsilon=0.03,
                **gpt2,
            ),
            torch.float32,
            bare=True,
        ),
        "llama-tied": Recipe(
            LlamaConfig(
                vocab_size=31,
                hidden_size=18,
                intermediate_size=11,
                num_attention_heads=9,
                num_key_value_heads=3,
                head_dim=4,
                tie_word_embeddings=True,
                rope_parameters={"rope_type": "default", "rope_theta": 50.0},
                **llama,
            ),
            torch.bfloat16,
        ),
        "llama-split": Recipe(
            LlamaConfig(
                vocab_size=29,
                hidden_size=12,
                intermediate_size=13,
                num_attention_heads=2,
                num_key_value_heads=1,
                attention_bias=True,
                mlp_bias=True,
                rms_norm_eps=0.03,
                **llama,
            ),
            torch.float16,
            file_size="2KB",
        ),
    }


def draw_model(recipe: Recipe) -> transformers.PreTrainedModel:
    """In float32, with values that the recipe's dtype holds exactly.

    Biases and norms are random too, and all is far larger than at the start of training, so that a
    mistake anywhere shows in the logits.
    """
    model = AutoModelForCausalLM.from_config(recipe.config, dtype=torch.float32).eval()
    for name, weight in model.named_parameters():
        is_gain = weight.ndim == 1 and name.endswith("weight")
        weight.copy_((torch.randn_like(weight) * 0.4 + is_gain).to(recipe.dtype))
    return model


def telling_answers(model: transformers.PreTrainedModel) -> dict[str, torch.Tensor] | None:
    """None if the greedy tokens hardly vary, or if rounding could change one."""
    tokens = torch.randint(model.config.vocab_size, (1, PROMPT_LENGTH))
    tokens[0, :2] = torch.tensor([model.config.vocab_size - 1, 0])
    for _ in range(NEW_TOKENS):
        logits = model(tokens).logits[0]
        best = logits[-1].topk(2)
        if best.values[0] - best.values[1] < 0.01:
            return None
        tokens = torch.cat([tokens, best.indices[None, :1]], dim=1)
    prompt, greedy = tokens[0, :PROMPT_LENGTH], tokens[0, PROMPT_LENGTH:]
    if len(greedy.unique()) < 6:
        return None
    answers = {"input_ids": prompt, "logits": logits[:PROMPT_LENGTH], "greedy": greedy}
    return {name: tensor.clone() for name, tensor in answers.items()}


def write(folder: Path, recipe: Recipe) -> None:
    torch.manual_seed(0)
    answers = None
    while answers is None:
        model = draw_model(recipe)
        answers = telling_answers(model)
    shutil.rmtree(folder, ignore_errors=True)
    saved = model.base_model if recipe.bare else model
    saved.to(recipe.dtype).save_pretrained(folder, max_shard_size=recipe.file_size)
    save_file(answers, folder / "reference.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    data = Path(__file__).resolve().parent.parent / "tests/examples/data"
    parser.add_argument("--into", type=Path, default=data, help="default: %(default)s")
    into = parser.parse_args().into
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    for name, recipe in recipes().items():
        write(into / name, recipe)
        print(into / name)


if __name__ == "__main__":
    main()
