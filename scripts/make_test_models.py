#!/usr/bin/env python3
"""Writes the tiny random checkpoints under tests/models/data/, with transformers' answers.

Each folder is what `save_pretrained` makes, and beside it lies reference.safetensors: a prompt
(`input_ids`), its float32 `logits`, and the tokens that follow it: `greedy`, and `penalised`
under a repetition penalty. `losses` are those of three steps of AdamW on `rows`.
"""

import argparse
import copy
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, GPT2Config, LlamaConfig

PROMPT_LENGTH = 7
NEW_TOKENS = 16
PENALTY = 1.5
NO_SPECIAL_TOKENS = {"bos_token_id": None, "eos_token_id": None}


@dataclass
class Recipe:
    config: transformers.PretrainedConfig
    dtype: torch.dtype
    # Saves the model without its head, so that the names lack their prefix.
    bare: bool = False
    file_size: str = "1GB"


def rope(kind: str, **numbers: float) -> dict[str, Any]:
    return {"rope_type": kind, "rope_theta": 50.0, **numbers}


def family(model_type: str, **changes: Any) -> Recipe:
    """Sizes that divide by little, with the family's own fields. Windows are shorter than texts."""
    settings = {
        "vocab_size": 29,
        "hidden_size": 18,
        "intermediate_size": 11,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 3,
        "head_dim": 8,
        "max_position_embeddings": 24,
        "pad_token_id": None,
        **NO_SPECIAL_TOKENS,
        **changes,
    }
    if model_type == "gpt_neox":
        del settings["num_key_value_heads"], settings["head_dim"]
    return Recipe(AutoConfig.for_model(model_type, **settings), torch.bfloat16)


def family_recipes() -> dict[str, Recipe]:
    llama3 = rope(
        "llama3",
        factor=4.0,
        low_freq_factor=0.5,
        high_freq_factor=2.0,
        original_max_position_embeddings=16,
    )
    # Tied to its scaled embedding, a random Gemma only repeats the last token.
    gemma = {
        "sliding_window": 4,
        "query_pre_attn_scalar": 3,
        "pad_token_id": 0,
        "tie_word_embeddings": False,
    }
    neox = {"hidden_size": 24, "num_attention_heads": 3}
    return {
        "llama3": family("llama", rope_parameters=llama3),
        "mistral": family("mistral", sliding_window=5, rope_parameters=rope("linear", factor=3.0)),
        "qwen2": family(
            "qwen2",
            use_sliding_window=True,
            sliding_window=3,
            max_window_layers=1,
            tie_word_embeddings=True,
            rope_parameters=rope("yarn", factor=2.0, original_max_position_embeddings=12),
        ),
        "qwen3": family(
            "qwen3",
            attention_bias=True,
            rope_parameters=rope(
                "yarn",
                factor=1.5,
                original_max_position_embeddings=16,
                beta_fast=2.0,
                beta_slow=0.25,
                mscale=3.0,
                mscale_all_dim=0.5,
                truncate=False,
            ),
        ),
        "gemma2": family(
            "gemma2", attn_logit_softcapping=2.0, final_logit_softcapping=6.0, **gemma
        ),
        "gemma3": family(
            "gemma3_text",
            layer_types=["sliding_attention", "full_attention"],
            rope_parameters={
                "full_attention": rope("linear", factor=2.0),
                "sliding_attention": rope("default", rope_theta=7.0),
            },
            **gemma,
        ),
        "phi3": family(
            "phi3", sliding_window=6, rope_parameters=rope("default", partial_rotary_factor=0.75)
        ),
        "neox": family(
            "gpt_neox", rope_parameters=rope("default", partial_rotary_factor=0.5), **neox
        ),
        "neox-serial": family(
            "gpt_neox", use_parallel_residual=False, attention_bias=False, hidden_act="relu", **neox
        ),
    }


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
        **family_recipes(),
    }


def draw_model(recipe: Recipe) -> transformers.PreTrainedModel:
    """In float32, with values that the recipe's dtype holds exactly.

    Biases and norms are random too, and all is far larger than at the start of training, so that a
    mistake anywhere shows in the logits.
    """
    # Only the plain attention applies a soft cap.
    model = AutoModelForCausalLM.from_config(
        recipe.config, dtype=torch.float32, attn_implementation="eager"
    ).eval()
    stores_gains = not recipe.config.model_type.startswith("gemma")
    for name, weight in model.named_parameters():
        is_gain = stores_gains and weight.ndim == 1 and name.endswith("weight")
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


def penalised_tokens(model: transformers.PreTrainedModel, prompt: torch.Tensor) -> torch.Tensor:
    made = model.generate(
        prompt[None],
        attention_mask=torch.ones_like(prompt[None]),
        do_sample=False,
        max_new_tokens=NEW_TOKENS,
        repetition_penalty=PENALTY,
    )
    return made[0, PROMPT_LENGTH:].clone()


@torch.enable_grad()
def training_answers(model: transformers.PreTrainedModel) -> dict[str, torch.Tensor]:
    """On a copy of the model, which stays without dropout."""
    model = copy.deepcopy(model)
    rows = torch.randint(model.config.vocab_size, (3, 12))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    losses = []
    for _ in range(3):
        loss = model(rows, labels=rows).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return {"rows": rows, "losses": torch.stack(losses)}


def write(folder: Path, recipe: Recipe) -> None:
    torch.manual_seed(0)
    answers = None
    while answers is None:
        model = draw_model(recipe)
        answers = telling_answers(model)
    answers["penalised"] = penalised_tokens(model, answers["input_ids"])
    answers |= training_answers(model)
    shutil.rmtree(folder, ignore_errors=True)
    saved = model.base_model if recipe.bare else model
    saved.to(recipe.dtype).save_pretrained(folder, max_shard_size=recipe.file_size)
    save_file(answers, folder / "reference.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    data = Path(__file__).resolve().parent.parent / "tests/models/data"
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
