"""Checks the Llama example's greedy tokens against Hugging Face transformers in fp32, and prints its speed.

Usage: llama_against_transformers.py PATH/TO/llama MODEL
transformers is given our tokens, so that one close call does not hide those after it.
"""

import statistics
import subprocess
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MARGIN = 0.5
PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n",
    "Once upon a time, in a village by the sea,",
    "1, 1, 2, 3, 5, 8, 13,",
    "Photosynthesis is the process by which",
    "Dear hiring manager,\n\nI am writing to",
    "Übersetze ins Englische: Das Wetter ist heute schön. 🌞 Translation:",
    "SELECT name, COUNT(*) FROM orders",
    "<|im_start|>user\nExplain in detail how a rainbow forms.<|im_end|>\n<|im_start|>assistant\n",
    "The committee met on Monday to discuss the budget, and on Tuesday to discuss the roads. " * 8 + "On Wednesday",
]


def main(llama: str, name: str) -> int:
    flags = ["--model", name, "--device", "cpu", "--max-tokens", "64", "--token-ids", "--prompt"]
    runs = [subprocess.run([llama, *flags, prompt], check=True, capture_output=True, text=True) for prompt in PROMPTS]
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    total, clear, wrong = 0, 0, 0
    for prompt, run in zip(PROMPTS, runs, strict=True):
        given, ours = tokenizer(prompt).input_ids, [int(token) for token in run.stdout.split()]
        with torch.no_grad():
            logits, tokens = model(torch.tensor([given + ours])).logits[0, len(given) - 1 : -1].topk(2)
        is_clear = logits[:, 0] - logits[:, 1] > MARGIN
        total, clear = total + len(ours), clear + int(is_clear.sum())
        wrong += int((is_clear & (tokens[:, 0] != torch.tensor(ours))).sum())
    speeds = [float(run.stderr.split()[-2]) for run in runs]
    print(f"{total} tokens; of the {clear} that lead by more than {MARGIN}, {wrong} differ")
    print(f"{statistics.median(speeds):.0f} tokens/s, from {min(speeds):.0f} to {max(speeds):.0f}")
    return int(wrong > 0 or clear == 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2]))
