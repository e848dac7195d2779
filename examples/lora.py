"""Fine-tune LoRA adapters across four clients with nothing to tune, and save them for peft.

    python examples/lora.py /usr/share/wordnet

The texts are WordNet's definitions of nouns, from Debian's wordnet-base. The task is to tell their subject,
and each client has mostly one or two of the four.
"""

import argparse
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
from torch.utils.data import DataLoader

import fedkeel as fk

NAME = "sentence-transformers/all-MiniLM-L6-v2"
SUBJECTS = ["04", "07", "09", "10"]  # acts, attributes, cognition and communication

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("wordnet", type=Path)
parser.add_argument("--rounds", type=int, default=7)
parser.add_argument("--local-steps", type=int, default=40)
parser.add_argument("--out", default="adapter")
options = parser.parse_args()

torch.manual_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
base = transformers.AutoModelForSequenceClassification.from_pretrained(
    NAME, num_hidden_layers=2, num_labels=4
)
module = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=16))

lines = (options.wordnet / "data.noun").read_text().splitlines()
rows = []
for label, subject in enumerate(SUBJECTS):
    texts = [line.partition("|")[2] for line in lines if line.split()[1:2] == [subject] and "|" in line]
    for text in np.random.default_rng(0).permutation(texts)[:1250].tolist():
        rows.append({**tokenizer(text.split(";")[0], truncation=True, max_length=12), "label": label})
test, train = rows[::5], [row for number, row in enumerate(rows) if number % 5]

collate = transformers.DataCollatorWithPadding(tokenizer)
parts = fk.partition([row["label"] for row in train], 4, alpha=0.5)
clients = [DataLoader([train[i] for i in part], collate_fn=collate) for part in parts]

problem = fk.from_torch(module, None, clients)
method = fk.Auto(batch_size=8, local_steps=options.local_steps)
result = fk.run(problem, method, options.rounds, test=DataLoader(test, collate_fn=collate), eval_every=0)
result.module.save_pretrained(options.out)
print(f"Test accuracy {result.history.test_accuracy.iloc[-1]:.3f}. The adapter is in {options.out}.")
print(f"Clients sent {result.ledger.bytes_up:,} bytes in {result.ledger.exchanges} exchanges.")
