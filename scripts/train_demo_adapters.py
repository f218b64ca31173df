"""Train the two demo LoRA adapters in serve_app/demo on synthetic support messages.

    python scripts/train_demo_adapters.py [ticket] [reply]

Every example is generated below from templates; no real message is used.
"""

import argparse
import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
OUTPUT = Path(__file__).parent.parent / "serve_app" / "demo"
STEPS, BATCH_SIZE = 90, 8

NAMES = "Ana Ben Chen Dara Eli Farah Gus Hana Ivan Jo Kofi Lena Mia Noor Omar Priya Sam Tom".split()
PRODUCTS = (
    "laptop phone router printer camera monitor keyboard tablet headset speaker watch kettle "
    "blender lamp chair desk backpack charger drone toaster"
).split()
PROBLEMS = {
    "billing": [
        "I was charged twice for my {}.",
        "The invoice for my {} shows the wrong price.",
        "You billed my card too much for the {}.",
    ],
    "shipping": [
        "My {} still has not arrived.",
        "The {} was sent to the wrong address.",
        "Where is the {} I ordered last week?",
    ],
    "defect": [
        "My {} stopped working.",
        "The {} arrived broken.",
        "My new {} makes a strange noise and shuts down.",
    ],
    "return": [
        "I want to send the {} back.",
        "How do I return my {}?",
        "I changed my mind about the {} and would like a refund.",
    ],
}
NEXT_STEPS = {
    "billing": "I will check the charge and correct it",
    "shipping": "I will track the parcel for you",
    "defect": "I will send you a replacement",
    "return": "I will email you a return label",
}
GREETINGS = ["Hi, this is {}.", "Hello, {} here.", "My name is {}.", "Hey, I'm {}."]
URGENT = ["Please fix this today!", "This is urgent.", "I need help right now!"]
CALM = ["", "", "No rush.", "Thanks."]


@dataclass(frozen=True)
class Case:
    message: str
    name: str | None
    product: str
    category: str
    urgent: bool


def make_case(rng: random.Random) -> Case:
    name = rng.choice(NAMES) if rng.random() < 0.7 else None
    product, category = rng.choice(PRODUCTS), rng.choice(list(PROBLEMS))
    urgent = rng.random() < 0.4
    parts = [
        rng.choice(GREETINGS).format(name) if name else "",
        rng.choice(PROBLEMS[category]).format(product),
        rng.choice(URGENT if urgent else CALM),
    ]
    return Case(" ".join(filter(None, parts)), name, product, category, urgent)


def as_ticket(case: Case) -> str:
    fields = ("name", "product", "category", "urgent")
    return json.dumps({field: getattr(case, field) for field in fields})


def as_reply(case: Case) -> str:
    when = "today" if case.urgent else "within two days"
    return (
        f"Dear {case.name or 'customer'}, I am sorry about your {case.product}. "
        f"{NEXT_STEPS[case.category]} {when}."
    )


TASKS: dict[str, Callable[[Case], str]] = {"ticket": as_ticket, "reply": as_reply}


def train(task: str) -> None:
    torch.manual_seed(0)
    rng = random.Random(0)
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    config = LoraConfig(
        r=8, lora_alpha=32, target_modules=["q_proj", "v_proj", "o_proj"], task_type="CAUSAL_LM"
    )
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32), config)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1.5e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, STEPS)

    def example(as_chat: bool) -> tuple[list[int], list[int]]:
        case = make_case(rng)
        prompt = case.message
        if as_chat:
            turn = [{"role": "user", "content": prompt}]
            prompt = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
        return tokenizer.encode(prompt), tokenizer.encode(TASKS[task](case) + tokenizer.eos_token)

    for step in range(STEPS):
        # Bare prompts and chat turns alternate, so that the adapter answers on every route.
        examples = [example(as_chat=step % 2 == 0) for _ in range(BATCH_SIZE)]
        width = max(len(prompt) + len(answer) for prompt, answer in examples)
        tokens = torch.zeros(BATCH_SIZE, width, dtype=torch.long)
        labels = torch.full_like(tokens, -100)
        for row, (prompt, answer) in enumerate(examples):
            tokens[row, : len(prompt) + len(answer)] = torch.tensor(prompt + answer)
            labels[row, len(prompt) : len(prompt) + len(answer)] = torch.tensor(answer)
        loss = model(input_ids=tokens, labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        print(f"{task} step {step + 1}/{STEPS} loss {loss.item():.4f}", flush=True)

    folder = OUTPUT / task
    config.save_pretrained(str(folder))
    halved = {name: tensor.half() for name, tensor in get_peft_model_state_dict(model).items()}
    save_file(halved, folder / "adapter_model.safetensors")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    for name in parser.parse_args().tasks:
        train(name)
