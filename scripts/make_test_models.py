#!/usr/bin/env python3
"""Writes the tiny random checkpoints under tests/models/data/, with transformers' answers.

Each folder is what `save_pretrained` makes, and beside it lies reference.safetensors: a prompt
(`input_ids`), its float32 `logits`, and the tokens that follow it: `greedy`, and `penalised`
under a repetition penalty. `losses` are those of three steps of AdamW on `rows`.

A model with experts also has gradients.safetensors, and its weights once more in stacked/, in the
form in which transformers holds them in memory.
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
from transformers.models.granitemoe.modeling_granitemoe import load_balancing_loss_func

PROMPT_LENGTH = 7
NEW_TOKENS = 16
PENALTY = 1.5
BALANCE_LOSS = 0.3
NO_LABEL = -100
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


def expert_recipes() -> dict[str, Recipe]:
    """Five experts, which neither two nor three ranks divide."""
    sizes = {
        "hidden_size": 10,
        "intermediate_size": 7,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 4,
        "num_experts_per_tok": 2,
    }
    qwen = {"num_experts": 5, "moe_intermediate_size": 3, "use_sliding_window": True, **sizes}
    return {
        "mixtral": family("mixtral", num_local_experts=5, sliding_window=5, **sizes),
        "qwen2-moe": family(
            "qwen2_moe", shared_expert_intermediate_size=5, sliding_window=3, **qwen
        ),
        "qwen3-moe": family(
            "qwen3_moe",
            num_hidden_layers=3,
            mlp_only_layers=[1],
            norm_topk_prob=True,
            sliding_window=4,
            **{**qwen, "num_experts_per_tok": 3},
        ),
        "granitemoe": family(
            "granitemoe",
            num_local_experts=5,
            embedding_multiplier=1.5,
            residual_multiplier=0.7,
            attention_multiplier=0.4,
            logits_scaling=0.8,
            **sizes,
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
        **expert_recipes(),
    }


def plain_model(config: transformers.PretrainedConfig) -> transformers.PreTrainedModel:
    """Only the plain attention applies a soft cap, and only the plain experts take any sizes."""
    return AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    ).eval()


def draw_model(recipe: Recipe) -> transformers.PreTrainedModel:
    """In float32, with values that the recipe's dtype holds exactly.

    Biases and norms are random too, and all is far larger than at the start of training, so that a
    mistake anywhere shows in the logits.
    """
    model = plain_model(recipe.config)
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


def stored_name(model_type: str, name: str) -> str:
    """Tessera keeps the names that a Granite has in files."""
    if model_type != "granitemoe":
        return name
    name = name.replace("experts.gate_up_proj", "input_linear.weight")
    name = name.replace("experts.down_proj", "output_linear.weight")
    return name.replace("router.weight", "router.layer.weight")


def with_balance_loss(
    model: transformers.PreTrainedModel, tokens: torch.Tensor, mask: torch.Tensor
) -> tuple[Any, torch.Tensor]:
    if model.config.model_type != "granitemoe":
        output = model(tokens, attention_mask=mask, output_router_logits=True)
        return output, output.aux_loss
    # Transformers 5.17 does not collect a Granite's router logits, and so gives it a loss of 0.
    logits: list[torch.Tensor] = []
    for layer in model.model.layers:
        layer.block_sparse_moe.router.register_forward_hook(lambda _, __, y: logits.append(y[2]))
    output = model(tokens, attention_mask=mask)
    sizes = (model.config.num_local_experts, model.config.num_experts_per_tok)
    return output, load_balancing_loss_func(tuple(logits), *sizes, mask)


@torch.enable_grad()
def gradient_answers(
    model: transformers.PreTrainedModel, tokens: torch.Tensor, lengths: list[int], top_k: int
) -> dict[str, torch.Tensor]:
    """Of the mean loss plus the balance loss. What follows a row's length is padding."""
    config = copy.deepcopy(model.config)
    config.num_experts_per_tok = top_k
    routed = plain_model(config)
    routed.load_state_dict(model.state_dict())
    mask = torch.arange(tokens.shape[1]) < torch.tensor(lengths)[:, None]
    labels = torch.randint_like(tokens, config.vocab_size).masked_fill(~mask, NO_LABEL)
    output, balance_loss = with_balance_loss(routed, tokens, mask.long())
    loss = torch.nn.functional.cross_entropy(output.logits.flatten(0, 1), labels.flatten())
    loss = loss + BALANCE_LOSS * balance_loss
    loss.backward()
    answers = {"tokens": tokens, "labels": labels, "loss": loss.detach()}
    answers |= {"top_k": torch.tensor(top_k), "logits": output.logits.detach()[0].clone()}
    for name, weight in routed.named_parameters():
        answers[stored_name(config.model_type, name)] = weight.grad
    return answers


def write_gradients(folder: Path, model: transformers.PreTrainedModel) -> None:
    vocabulary, top_k = model.config.vocab_size, model.config.num_experts_per_tok
    cases = {
        "padded": gradient_answers(model, torch.randint(vocabulary, (4, 7)), [7, 3, 1, 6], top_k),
        "one row": gradient_answers(model, torch.randint(vocabulary, (1, 7)), [7], top_k),
        # Equal tokens stay equal in every layer, and so all choose alike.
        "one expert": gradient_answers(model, torch.full((3, 4), 11), [4, 4, 4], 1),
    }
    tensors = {f"{case}/{name}": x for case, all in cases.items() for name, x in all.items()}
    save_file(tensors, folder / "gradients.safetensors")


def write(folder: Path, recipe: Recipe) -> None:
    torch.manual_seed(0)
    answers = None
    while answers is None:
        model = draw_model(recipe)
        answers = telling_answers(model)
    answers["penalised"] = penalised_tokens(model, answers["input_ids"])
    answers |= training_answers(model)
    shutil.rmtree(folder, ignore_errors=True)
    has_experts = hasattr(recipe.config, "num_experts_per_tok")
    folder.mkdir(parents=True)
    if has_experts:
        write_gradients(folder, model)
    saved = model.base_model if recipe.bare else model
    saved.to(recipe.dtype).save_pretrained(folder, max_shard_size=recipe.file_size)
    if has_experts:
        saved.save_pretrained(folder / "stacked", save_original_format=False)
        (folder / "stacked/generation_config.json").unlink()
    save_file(answers, folder / "reference.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    data = Path(__file__).resolve().parent.parent / "tests/models/data"
    parser.add_argument("--into", type=Path, default=data, help="default: %(default)s")
    parser.add_argument("names", nargs="*", help="the models to write; by default all")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    for name in arguments.names or recipes():
        write(arguments.into / name, recipes()[name])
        print(arguments.into / name)


if __name__ == "__main__":
    main()
