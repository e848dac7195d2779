"""Untuned Auto against tuned methods, on pretrained models that four label-skewed clients fine-tune.

    python benchmarks/fine_tuning.py lora /usr/share/wordnet
    python benchmarks/fine_tuning.py resnet /usr/share/datasets/fashion-mnist

The folders are those of Debian's wordnet-base and dataset-fashion-mnist. The models come from Hugging Face.
"""

import argparse
import functools
from pathlib import Path

import fashion
import glosses
import peft
import torch
import transformers
import tuning

import fedkeel as fk

MINILM, RESNET = "sentence-transformers/all-MiniLM-L6-v2", "microsoft/resnet-18"
CLIENTS, TOKENS = 4, 12


def lora(folder):
    """Rank 8 on the queries and values of MiniLM's first two layers, with a new head, on short texts."""
    module = transformers.AutoModelForSequenceClassification.from_pretrained(
        MINILM, num_hidden_layers=2, num_labels=4
    )
    # The head reads the first token alone, so the last layer need not finish the others.
    last = module.bert.encoder.layer[-1].attention.output
    last.register_forward_pre_hook(lambda _, inputs: tuple(part[:, :1] for part in inputs))
    config = peft.LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=16, target_modules=["query", "value"])
    module = peft.get_peft_model(module, config)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    settings = {"padding": True, "truncation": True, "max_length": TOKENS, "return_tensors": "pt"}
    return module, [(tokenizer(texts.tolist(), **settings), y) for texts, y in glosses.load(folder)]


def resnet(folder):
    """All weights of ResNet-18's first two stages, with their BatchNorm and a new head, on images."""
    shape = {"depths": [2, 2], "hidden_sizes": [64, 128], "out_features": None, "out_indices": None}
    module = transformers.ResNetForImageClassification.from_pretrained(
        RESNET, **shape, num_labels=10, ignore_mismatched_sizes=True
    )

    def pixels(images):
        return {"pixel_values": torch.tensor(4 * images - 1).view(-1, 1, 28, 28).expand(-1, 3, -1, -1)}

    parts = zip(fashion.load(folder), (4000, 1000), strict=True)
    return module, [(pixels(x[:rows]), y[:rows].astype(int)) for (x, y), rows in parts]


TASKS = {
    "lora": (lora, 7, {"batch_size": 8, "local_steps": 40}, 3e-3),
    "resnet": (resnet, 6, {"batch_size": 8, "local_steps": 20}, 1e-3),
}


def contest(task, folder, seeds, cache=None, alpha=0.5):
    load, rounds, local, _ = TASKS[task]

    @functools.cache
    def build(seed):
        torch.manual_seed(seed)
        module, ((inputs, labels), (test, answers)) = load(folder)
        parts = fk.partition(labels, CLIENTS, alpha=alpha, seed=seed)
        clients = [({key: column[part] for key, column in inputs.items()}, labels[part]) for part in parts]

        def accuracy(trained):
            with torch.no_grad():
                return float((trained.eval()(**test).logits.argmax(dim=1).numpy() == answers).mean())

        return fk.from_torch(module, torch.nn.CrossEntropyLoss(), clients), accuracy

    return tuning.ModuleContest(f"{task} {alpha}", build, rounds, local, seeds, cache, rounds)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--alpha", type=float, default=0.5, help="of the Dirichlet split; lower is more skewed"
    )
    tuning.add_options(parser, methods=["AdamW"])
    options = parser.parse_args()

    transformers.logging.set_verbosity_error()
    rivals = tuning.families(options.methods, adamw=TASKS[options.task][3])
    contest(options.task, options.folder, options.seeds, options.cache, options.alpha).report(rivals)


if __name__ == "__main__":
    main()
