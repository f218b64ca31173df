"""Train a DoRA with GRPO until its answers say "cat". The server draws all of the samples.

peft-serve run HuggingFaceTB/SmolLM2-135M-Instruct --dtype float32 \\
    --set load_roots=policy --set logprobs_mode=processed
python scripts/grpo.py policy
"""

import json
import time
from pathlib import Path

import httpx2
import torch
import typer
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

TEMPERATURE = 0.9


def train(
    folder: Path,
    url: str = "http://127.0.0.1:8000",
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    prompt: str = "My favourite animal is the",
    word: str = "cat",
    steps: int = 10,
    group: int = 16,
    tokens: int = 6,
    learning_rate: float = 1e-3,
) -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(model)
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    config = LoraConfig("CAUSAL_LM", r=8, use_dora=True, target_modules=["q_proj", "v_proj"])
    policy = get_peft_model(base, config)
    optimizer = torch.optim.Adam(policy.parameters(), lr=learning_rate)
    server = httpx2.Client(base_url=url, timeout=120)
    prompt_ids = tokenizer.encode(prompt)
    for step in range(steps):
        began = time.perf_counter()
        policy.save_pretrained(str(folder))
        load = {"lora_name": "policy", "lora_path": str(folder.resolve()), "load_inplace": True}
        server.post("/v1/load_lora_adapter", json=load).raise_for_status()
        loading_s = time.perf_counter() - began

        request = {
            "model": "policy",
            "prompt": prompt_ids,
            "n": group,
            "max_tokens": tokens,
            "ignore_eos": True,  # so that all samples are equally long
            "temperature": TEMPERATURE,
            "seed": step * group,
            "logprobs": 0,
            "return_token_ids": True,
        }
        samples = server.post("/v1/completions", json=request).raise_for_status().json()["choices"]
        answers = torch.tensor([sample["token_ids"] for sample in samples])
        sampled = torch.tensor([sample["logprobs"]["token_logprobs"] for sample in samples])
        rewards = torch.tensor([float(word in sample["text"]) for sample in samples])

        inputs = torch.cat([torch.tensor(prompt_ids).expand(group, -1), answers[:, :-1]], dim=1)
        logits = policy(input_ids=inputs, logits_to_keep=tokens).logits / TEMPERATURE
        logprobs = logits.log_softmax(-1).gather(2, answers[..., None])[..., 0]
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
        # One update for each group, so the ratio is 1 and needs no clipping.
        loss = -((logprobs - sampled).exp() * advantages[:, None]).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        figures = {
            "reward": rewards.mean().item(),
            "largest_difference": (logprobs - sampled).abs().max().item(),
            "loading_s": loading_s,
            "step_s": time.perf_counter() - began,
        }
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    typer.run(train)
