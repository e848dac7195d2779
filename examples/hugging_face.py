"""Fine-tune the head of a pretrained Hugging Face model across three shops. Only the head is sent.

Each shop reviews its own goods, and the held-out reviews use words that no shop trained on.
"""

import itertools

import torch
from transformers import AutoModel, AutoTokenizer

import fedkeel as fk

NAME = "sentence-transformers/all-MiniLM-L6-v2"
GOODS = {"books": ["novel", "cookbook"], "tools": ["drill", "ladder"], "food": ["coffee", "cheese"]}
TRAINING_WORDS = ["awful", "useless", "disappointing", "poor"], ["great", "lovely", "excellent", "perfect"]
TEST_WORDS = ["terrible", "bad", "worthless"], ["wonderful", "superb", "fantastic"]


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = AutoModel.from_pretrained(NAME).requires_grad_(False).eval()
        self.head = torch.nn.Linear(self.body.config.hidden_size, 2)

    def forward(self, input_ids, attention_mask):
        tokens, mask = self.body(input_ids, attention_mask).last_hidden_state, attention_mask[..., None]
        return self.head((tokens * mask).sum(dim=1) / mask.sum(dim=1))


def reviews(goods, words):
    rows = [
        (f"The {good} was {word}.", y) for good, y in itertools.product(goods, (0, 1)) for word in words[y]
    ]
    texts, labels = zip(*rows, strict=True)
    inputs = tokenizer(list(texts), padding="max_length", max_length=10, return_tensors="pt")
    return (inputs.input_ids, inputs.attention_mask), torch.tensor(labels)


torch.manual_seed(0)
tokenizer, module = AutoTokenizer.from_pretrained(NAME), Classifier()
train = {shop: reviews(goods, TRAINING_WORDS) for shop, goods in GOODS.items()}
test = {shop: reviews(goods, TEST_WORDS) for shop, goods in GOODS.items()}

problem = fk.from_torch(module, torch.nn.CrossEntropyLoss(), train)
result = fk.run(problem, fk.Auto(batch_size=4, local_steps=5), rounds=3, test=test)
print(result.history[["round", "loss", "test_accuracy", "test_accuracy_worst"]].to_string(index=False))
size = sum(parameter.numel() for parameter in module.parameters())
print(f"{result.ledger.bytes_up:,} bytes were sent to the server; the model has {size:,} parameters.")
