"""Data and models as Hugging Face's users have them, against plain PyTorch."""

import copy
import pickle

import numpy as np
import pytest

import fedkeel as fk

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
nn, DataLoader = torch.nn, torch.utils.data.DataLoader

ONE_STEP = fk.FedAvg(step=1.0)
SMALL = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def model(task, dropout=0.0):
    torch.manual_seed(0)
    if task == "language":
        config = transformers.LlamaConfig(**SMALL, intermediate_size=8, initializer_range=0.3)
        return transformers.LlamaForCausalLM(config)
    rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    config = transformers.BertConfig(
        **SMALL, **rates, intermediate_size=8, num_labels=3, initializer_range=0.3
    )
    kinds = {"texts": "BertForSequenceClassification", "tokens": "BertForTokenClassification"}
    return getattr(transformers, kinds[task])(config)


def clients(task):
    def row(length):
        tokens = generator.integers(1, 20, length).tolist()
        labels = {"texts": tokens[0] % 3, "tokens": [t % 3 for t in tokens], "language": tokens}[task]
        return {"input_ids": tokens, "labels": labels}

    generator = np.random.default_rng(0)
    return [[row(n) for n in generator.integers(2, longest, rows)] for rows, longest in [(70, 5), (9, 12)]]


def padded(rows):
    def column(key, fill):
        return nn.utils.rnn.pad_sequence([torch.tensor(row[key]) for row in rows], True, fill)

    tokens, whole = column("input_ids", 0), np.ndim(rows[0]["labels"]) == 0
    labels = torch.tensor([row["labels"] for row in rows]) if whole else column("labels", -100)
    return transformers.BatchEncoding({"input_ids": tokens, "attention_mask": tokens > 0, "labels": labels})


def assert_pooled_step(problem, module, rows, test):
    result = fk.run(problem, ONE_STEP, 1, test=test)
    loss = module(**padded(rows)).loss
    assert result.history.loc[0, ["loss", "test_loss"]].tolist() == pytest.approx([loss.item()] * 2, rel=1e-5)
    loss.backward()
    for name, parameter in module.named_parameters():
        np.testing.assert_allclose(result.params[name], (parameter - parameter.grad).detach(), atol=1e-5)
    return result


@pytest.mark.parametrize("task", ["texts", "tokens", "language"])
def test_a_modules_own_loss_on_rows_of_varying_length_is_the_pooled_one(task):
    module, (first, second) = model(task), clients(task)
    problem = pickle.loads(pickle.dumps(fk.from_torch(module, None, [first, second], collate=padded)))
    assert_pooled_step(problem, module, first + second, test=second + first)


@pytest.mark.parametrize("loss", [None, nn.CrossEntropyLoss(), lambda output, _: output.loss])
@pytest.mark.parametrize("form", ["loader", "columns"])
def test_loaders_and_columns_train_alike_and_are_scored_by_their_logits(loss, form):
    module, (first, second) = model("texts"), clients("texts")
    given = [
        DataLoader(rows, 4, shuffle=True, collate_fn=padded) if form == "loader" else padded(rows)
        for rows in (first, second)
    ]
    batch = padded(first + second)
    expected = (module(**batch).logits.argmax(1) == batch["labels"]).double().mean().item()
    result = assert_pooled_step(fk.from_torch(module, loss, given), module, first + second, test=given)
    assert result.history.test_accuracy[0] == pytest.approx(expected)


def test_a_metric_sees_the_tokens_of_all_batches_with_the_padding_ignored():
    def accuracy(output, labels):
        return (output.logits.argmax(-1) == labels)[labels != -100].double().mean().item()

    module, (first, second) = model("tokens"), clients("tokens")
    problem = fk.from_torch(module, None, [first, second], collate=padded)
    scores = fk.run(problem, ONE_STEP, 0, metrics={"right": accuracy}).history
    batch = padded(first + second)
    assert scores.train_right[0] == pytest.approx(accuracy(module(**batch), batch["labels"]))


def test_a_language_models_tokens_are_counted_without_running_it_on_every_row():
    module, calls, rows = model("language"), [], clients("language")[0] * 10
    module.register_forward_pre_hook(lambda *_: calls.append(1))
    problem = fk.from_torch(module, None, [rows], collate=padded)
    assert problem.sizes.tolist() == [sum(len(row["labels"]) - 1 for row in rows)]
    assert len(calls) < 200


def test_dict_rows_need_no_collate_and_may_hold_other_columns():
    x, y = torch.randn(12, 3), torch.arange(12) % 2
    rows = [{"features": a.tolist(), "label": int(b), "name": "a text"} for a, b in zip(x, y, strict=True)]
    module = nn.Linear(3, 2)
    ours, expected = (
        fk.run(fk.from_torch(module, nn.CrossEntropyLoss(), [client], compile=False), ONE_STEP, 1).params
        for client in (rows, (x, y))
    )
    np.testing.assert_allclose(ours["weight"], expected["weight"], atol=1e-6)


def test_a_loader_holds_the_rows_of_its_sampler():
    data = torch.utils.data.TensorDataset(torch.arange(10.0)[:, None], torch.zeros(10, 1))
    loaders = [
        DataLoader(data, 2, sampler=torch.utils.data.SubsetRandomSampler([7, 1, 4]), drop_last=True),
        DataLoader(data, batch_sampler=[[0, 2], [9]]),
    ]
    problem = fk.from_torch(nn.Linear(1, 1), nn.MSELoss(), loaders, compile=False)
    assert [x.ravel().tolist() for x, _ in problem.clients] == [[1, 4, 7], [0, 2, 9]]


ROWS = clients("texts")[1]
BALANCED = torch.utils.data.WeightedRandomSampler([1.0] * len(ROWS), len(ROWS))


@pytest.mark.parametrize(
    ("given", "collate", "cause"),
    [
        ([ROWS], None, "cannot be stacked .* give collate="),
        ([DataLoader(ROWS, 2, sampler=BALANCED)], padded, "sampler of client 0"),
        (DataLoader(ROWS, 2), padded, "clients is one DataLoader"),
        ([ROWS], lambda rows: {"input_ids": padded(rows)["input_ids"]}, "returns no loss"),
        ([ROWS], lambda rows: {key: v.view(1, -1) for key, v in padded(rows).items()}, "do not pack"),
        ([padded(ROWS)], padded, "must be a Dataset or a list"),
    ],
)
def test_data_that_cannot_be_read_is_refused_with_a_cure(given, collate, cause):
    with pytest.raises(fk.InputError, match=cause):
        fk.from_torch(model("texts"), None, given, collate=collate)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_auto_trains_an_adapter_that_peft_saves_and_loads(dtype, tmp_path):
    base = model("texts", dropout=0.05).to(dtype)
    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["query", "value"])
    module, rows = peft.get_peft_model(copy.deepcopy(base), config), clients("texts")
    problem = fk.from_torch(module, None, [DataLoader(own, 8, collate_fn=padded) for own in rows])
    result = fk.run(problem, fk.Auto(local_steps=10), 4, eval_every=4)
    assert result.method.batch_size == 8
    assert result.history.loss.iloc[-1] < 0.9 * result.history.loss[0]
    assert all("lora" in name or "classifier" in name for name in result.params)

    result.module.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path)
    loss = loaded(**padded(rows[0] + rows[1])).loss.item()
    assert loss == pytest.approx(result.history.loss.iloc[-1], rel=2e-2 if dtype == torch.bfloat16 else 1e-5)


def test_bfloat16_weights_gather_steps_that_are_below_their_precision():
    module = nn.Linear(1, 1, bias=False).bfloat16()
    nn.init.ones_(module.weight)
    problem = fk.from_torch(module, nn.L1Loss(), [(torch.ones(4, 1), torch.zeros(4, 1))])
    result = fk.run(problem, fk.FedAvg(step=2**-12, local_steps=64), 2)
    assert result.params["weight"] == 1 - 2**-5 == result.module.weight.item()
    assert result.module.weight.dtype == torch.bfloat16
