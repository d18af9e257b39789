"""Trains two small LoRA adapters with PEFT, then runs both and the base model in one batch.

    pip install 'qiln[torch]'
    python examples/two_adapters.py adapters/

The training data is generated here. Adapters that are already in the folder are not trained again.
"""

import argparse
import json
import random
from pathlib import Path

from qiln import LLM, Sampling

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMES = ["Ada", "Ben", "Chloe", "Dev", "Elena", "Farid", "Grace", "Hugo", "Ines", "Jon", "Kira"]
CITIES = ["Paris", "Lima", "Oslo", "Cairo", "Tokyo", "Rome", "Delhi", "Austin", "Dublin", "Seoul"]
STYLES = {
    "json": lambda name, city: json.dumps({"name": name, "city": city}),
    "pirate": lambda name, city: f"Arr! {name} be droppin' anchor in {city}, matey!",
}
UNSEEN = ("Maria", "Lisbon")


def conversation(name, city):
    return [
        {"role": "system", "content": "Reply."},
        {"role": "user", "content": f"{name} lives in {city}."},
    ]


def training_batch(tokenizer, style, rng, size=4):
    """Padded token ids, and labels that cover the answers alone."""
    import torch

    rows, labels = [], []
    for _ in range(size):
        name, city = rng.choice(NAMES), rng.choice(CITIES)
        question = tokenizer.apply_chat_template(
            conversation(name, city), add_generation_prompt=True, tokenize=False
        )
        question = tokenizer.encode(question)
        answer = [*tokenizer.encode(style(name, city)), tokenizer.eos_token_id]
        rows.append(torch.tensor(question + answer))
        labels.append(torch.tensor([-100] * len(question) + answer))
    pad = torch.nn.utils.rnn.pad_sequence
    return {
        "input_ids": pad(rows, batch_first=True, padding_value=tokenizer.eos_token_id),
        "labels": pad(labels, batch_first=True, padding_value=-100),
    }


def train(style, folder, steps):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.manual_seed(0)
    rng = random.Random(0)
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    base = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    config = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(base, config)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    for step in range(1, steps + 1):
        loss = model(**training_batch(tokenizer, style, rng)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"{folder.name}: step {step} of {steps}, loss {loss.item():.3f}", flush=True)
    model.save_pretrained(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="where the adapters are kept")
    parser.add_argument("--steps", type=int, default=16, help="training steps per adapter")
    args = parser.parse_args()

    for name, style in STYLES.items():
        if not (args.folder / name / "adapter_model.safetensors").exists():
            train(style, args.folder / name, args.steps)

    with LLM(BASE) as llm:
        for name in STYLES:
            llm.load_adapter(name, args.folder / name)
        adapters = [None, *STYLES]
        prompt = conversation(*UNSEEN)
        results = llm.generate([prompt] * len(adapters), Sampling(max_tokens=32), adapters=adapters)
    print(f"\nuser: {conversation(*UNSEEN)[-1]['content']}")
    for adapter, result in zip(adapters, results, strict=True):
        print(f"{adapter or 'base'}: {result.text}")


if __name__ == "__main__":
    main()
