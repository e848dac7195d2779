"""Modules as people write them: recurrent, with attention, residual, and a LoRA adapter on BERT."""

import torch
from torch import nn
from workloads import WORDS

CLASSES, LENGTH = 10, 32


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.last = nn.Embedding(WORDS, 32), nn.Linear(64, CLASSES)
        self.lstm = nn.LSTM(32, 64, batch_first=True)

    def forward(self, tokens):
        return self.last(self.lstm(self.words(tokens))[0][:, -1])


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, 64), nn.Embedding(LENGTH, 64)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 128, batch_first=True), 2)
        self.last = nn.Linear(64, CLASSES)

    def forward(self, tokens):
        places = self.places(torch.arange(LENGTH, device=tokens.device))
        return self.last(self.encoder(self.words(tokens) + places).mean(1))


class Block(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        stride = after // before
        self.inner = nn.Sequential(*normed(before, after, stride), nn.ReLU(), *normed(after, after))
        self.shortcut = nn.Identity() if stride == 1 else nn.Conv2d(before, after, 1, stride)

    def forward(self, images):
        return torch.relu(self.inner(images) + self.shortcut(images))


def normed(before, after, stride=1):
    return nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.GroupNorm(4, after)


def resnet():
    stem = nn.Unflatten(1, (3, 32, 32)), *normed(3, 16), nn.ReLU()
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, CLASSES)
    return nn.Sequential(*stem, Block(16, 16), Block(16, 32), Block(32, 64), *head)


class Adapted(nn.Module):
    """Two layers of MiniLM's size, with random frozen weights."""

    def __init__(self):
        import peft
        import transformers

        super().__init__()
        sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 2}
        config = transformers.BertConfig(vocab_size=WORDS, num_labels=CLASSES, **sizes)
        base = transformers.BertForSequenceClassification(config)
        self.bert = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", r=8))

    def forward(self, tokens):
        return self.bert(input_ids=tokens).logits


MODULES = {
    "lstm": Recurrent,
    "transformer": Transformer,
    "resnet": resnet,
    "resnet, channels last": lambda: resnet().to(memory_format=torch.channels_last),
    "lora": Adapted,
}
