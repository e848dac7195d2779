import jax.numpy as jnp
import numpy as np
import pytest
from sklearn import metrics as oracle

import fedkeel as fk

METHOD = fk.GradientDescent(step=0.5)


def sites(seed, sizes=(30, 700, 9)):
    generator = np.random.default_rng(seed)
    designs = [generator.normal(shift, 1, (rows, 3)) for shift, rows in enumerate(sizes)]
    return {
        name: (design, (design @ [1, -1, 0.5] + generator.normal(size=len(design)) > 0.5).astype(int))
        for name, design in zip("abc", designs, strict=False)
    }


def pooled(clients):
    return tuple(map(np.concatenate, zip(*clients.values(), strict=True)))


def chances(params, design):
    return 1 / (1 + np.exp(-design @ params))


def logistic(params, batch):
    scores = batch[0] @ params
    return (jnp.logaddexp(0, scores) - batch[1] * scores).mean()


def run(problem, **keywords):
    return fk.run(problem, METHOD, rounds=3, engine="eager", **keywords)


def test_glm_scores_are_those_of_scikit_learn_without_the_penalty():
    test = sites(1)
    result = run(fk.glm(sites(0), l2=0.3), test=test)
    last = result.history.iloc[-1]
    for suffix, (design, y) in {"": pooled(test), **{f"[{name}]": test[name] for name in test}}.items():
        predicted = chances(result.params, design)
        assert last[f"test_loss{suffix}"] == pytest.approx(oracle.log_loss(y, predicted, labels=[0, 1]))
        assert last[f"test_accuracy{suffix}"] == pytest.approx(oracle.accuracy_score(y, predicted > 0.5))
    assert last["test_loss_worst"] == max(last[f"test_loss[{name}]"] for name in test)
    assert last["test_accuracy_worst"] == min(last[f"test_accuracy[{name}]"] for name in test)


@pytest.mark.filterwarnings("ignore:Only one class")
def test_a_metric_that_is_no_row_mean_is_taken_on_all_rows_at_once():
    test = sites(1)
    test["c"] = test["c"][0], np.ones(9, int)
    result = run(fk.glm(sites(0)), validation=test, metrics={"auc": lambda p, y: oracle.roc_auc_score(y, p)})
    last, (design, y) = result.history.iloc[-1], pooled(test)
    assert last["validation_auc"] == pytest.approx(oracle.roc_auc_score(y, design @ result.params))
    assert np.isnan(last["validation_auc[c]"])
    assert last["validation_auc_worst"] == min(last["validation_auc[a]"], last["validation_auc[b]"])


def test_a_jax_problem_is_scored_like_the_same_glm():
    test = sites(1)
    right = {"accuracy": lambda params, batch: ((batch[0] @ params > 0) == batch[1]).mean()}
    own = run(fk.Problem(logistic, sites(0), np.zeros(3)), test=test, metrics=right).history.filter(
        like="test"
    )
    linear = run(fk.glm(sites(0)), test=test).history[own.columns]
    np.testing.assert_allclose(own, linear, rtol=1e-6)


def test_a_torch_module_is_scored_in_evaluation_mode():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Dropout(0.5), torch.nn.Linear(8, 2))
    train, test = (
        {name: (torch.tensor(x).float(), torch.tensor(y)) for name, (x, y) in sites(seed).items()}
        for seed in (0, 1)
    )
    loss = torch.nn.functional.cross_entropy
    result = fk.run(fk.from_torch(module, loss, train), METHOD, rounds=2, test=test)
    inputs, targets = map(torch.cat, zip(*test.values(), strict=True))
    scores, last = result.module.eval()(inputs).detach(), result.history.iloc[-1]
    assert last["test_loss"] == pytest.approx(loss(scores, targets).item(), rel=1e-5)
    assert last["test_accuracy"] == pytest.approx(oracle.accuracy_score(targets, scores.argmax(1)))


def test_the_worst_client_follows_the_metric_s_direction():
    def gap(output, target):
        return np.abs(output - target).mean()

    metrics = {"abs_error": gap, "gap": fk.Metric(gap, lower_is_better=True), "score": gap}
    last = run(fk.glm(sites(0)), test=sites(1), metrics=metrics).history.iloc[-1]
    each = [last[f"test_gap[{name}]"] for name in "abc"]
    assert last["test_abs_error_worst"] == last["test_gap_worst"] == max(each)
    assert last["test_score_worst"] == min(each)


def test_scores_cost_nothing_and_always_fill_the_last_row():
    problem = fk.glm(sites(0))
    result = run(problem, test=pooled(sites(1)), eval_every=0)
    assert result.ledger == run(problem).ledger
    assert result.history["test_loss"].notna().tolist() == [False, False, False, True]
    assert "test_loss_worst" not in result.history


def test_metrics_alone_score_the_training_rows():
    history = run(fk.glm(sites(0)), metrics="accuracy").history
    np.testing.assert_allclose(history["train_loss"], history["loss"])
    assert "train_accuracy[b]" in history


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"test": (np.ones((4, 2)), np.ones(4))}, "test: .*client 0"),
        ({"validation": {"x": (np.ones((0, 3)), np.ones(0))}}, "validation: client x has no rows"),
        ({"test": []}, "no clients"),
        ({"metrics": "f1"}, "not known"),
        ({"metrics": {"loss": max}}, "cannot be called"),
        ({"metrics": {"each": lambda output, target: output}}, "one number"),
    ],
)
def test_bad_held_out_input_is_named(keywords, message):
    with pytest.raises(fk.InputError, match=message):
        run(fk.glm(sites(0)), **keywords)


def test_accuracy_is_refused_where_no_classes_are_known():
    with pytest.raises(fk.InputError, match="give a function"):
        run(fk.glm(sites(0), "gaussian"), metrics="accuracy")
    with pytest.raises(fk.InputError, match="params, batch"):
        run(fk.Problem(logistic, sites(0), np.zeros(3)), metrics="accuracy")
