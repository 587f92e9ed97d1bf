"""`train` and `predict` as a user runs them."""

import json
import re
import sys

import numpy as np
import pytest
import tensorflow as tf
from sklearn.metrics import ndcg_score

from strategy_utils.cli import main
from strategy_utils.ranking.data import read_lists
from tests.harness import CLI, DATA, needs_data, run, under
from tests.ranking.data import writers

MQ2008 = [
    f"--train_input_pattern={DATA}/mq2008/S[123].txt",
    f"--valid_input_pattern={DATA}/mq2008/S4.txt",
    f"--test_input_pattern={DATA}/mq2008/S5.txt",
]


@needs_data
@pytest.mark.stack
@pytest.mark.system
@pytest.mark.parametrize(
    "setting",
    [
        "workers2",
        *(pytest.param(s, marks=pytest.mark.exhaustive) for s in ("off", "mirrored2", "ps")),
    ],
)
def test_default_flags_learn_mq2008(setting, tmp_path):
    run(under(setting, [*CLI, "train", *MQ2008, f"--model_dir={tmp_path}"]))
    test = json.loads((tmp_path / "metrics.json").read_text())["test"]
    assert test["ndcg_10"] >= 0.44
    assert (test["queries"], test["documents"]) == (156, 2874)
    expected = {"checkpoints", "export", "metrics.json", "settings.json", "train", "validation"}
    assert {path.name for path in tmp_path.iterdir()} == expected
    assert len(list(tmp_path.glob("export/*"))) == len(list(tmp_path.rglob("saved_model.pb"))) == 2


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A model trained on raw features of very different scales, with a query's rows scattered."""
    folder, random = tmp_path_factory.mktemp("trained"), np.random.default_rng(0)
    for name, count in (("train", 1200), ("test", 240)):
        signal = random.normal(size=(count, 3))
        labels = np.digitize(signal.sum(1) + random.normal(0, 0.3, count), [0, 1.5])
        for values in (signal, labels):  # Twins in one query: a tie whose order does not matter.
            values[1::24] = values[13::24]
        rows = np.c_[
            signal[:, 0] * 1e-6, np.exp(3 * signal[:, 1]) * 1e5, signal[:, 2] + 50, np.ones(count)
        ]
        lines = [
            f"{label} qid:q{i % 12 + i // 120 * 12} "
            + " ".join(f"{k}:{v:.7g}" for k, v in enumerate(row, 1))
            for i, (label, row) in enumerate(zip(labels, rows, strict=True))
        ]
        (folder / f"{name}.txt").write_text("\n".join(lines))
    flags = [
        f"--{kind}_input_pattern={folder}/{name}.txt"
        for kind, name in (("train", "train"), ("valid", "train"), ("test", "test"))
    ]
    (folder / "flags").write_text(
        "\n".join([*flags, "--use_log1p=True", "--num_epochs=12", "--list_size=8"])
    )
    assert main(["train", f"--flagfile={folder}/flags", f"--model_dir={folder}/model"]) == 0
    return folder


def predict(folder, source, output, *flags):
    arguments = [f"--model_dir={folder}/model", f"--input_pattern={source}", f"--output={output}"]
    assert main(["predict", *arguments, *flags]) == 0
    return output


SERVE = """
import sys, numpy as np, tensorflow as tf
sys.modules["strategy_utils"] = None
model, inputs = tf.saved_model.load(sys.argv[1]), np.load(sys.argv[2], allow_pickle=True)
scores = [model.signatures[k](inputs=tf.constant(v))["outputs"] for k, v in inputs.items()]
np.save(sys.argv[3], [np.ravel(each) for each in scores])
"""


@pytest.mark.stack
def test_every_signature_gives_predicts_scores_without_this_package(trained, tmp_path):
    lists = read_lists(str(trained / "test.txt"))
    scores = np.loadtxt(predict(trained, trained / "test.txt", tmp_path / "scores"))[
        lists.positions
    ]
    features = lists.batch(range(len(lists)))[0]
    named = [
        {f"custom_features_{k}": v for k, v in enumerate(row, 1)}
        for row in features.reshape(-1, 4).tolist()
    ]
    examples = np.array([writers.example(row) for row in named], object)
    inputs = {
        "dense": features,
        "serving_default": examples,
        "tensorflow/serving/regress": examples,
        "tensorflow/serving/predict": np.array(list(writers.example_lists(lists)), object),
    }
    np.savez(tmp_path / "inputs.npz", **inputs)
    export = trained / "model/export/best_model_by_metric"
    run([sys.executable, "-c", SERVE, export, tmp_path / "inputs.npz", tmp_path / "served.npy"])
    np.testing.assert_allclose(np.load(tmp_path / "served.npy"), [scores] * 4, atol=1e-5)
    elwc = writers.write_elwc(tmp_path / "test.tfrecord", lists)
    np.testing.assert_allclose(
        np.loadtxt(predict(trained, elwc, tmp_path / "scores")), scores, atol=1e-6
    )


def test_a_standard_evaluator_scores_the_trec_run_as_we_do(trained, tmp_path):
    import ir_measures as ir

    ours = json.loads((trained / "model/metrics.json").read_text())["test"]
    assert ours["ndcg_10"] > 0.9
    lists = read_lists(str(trained / "test.txt"))
    queries = np.repeat(lists.query_ids, lists.sizes).tolist()
    qrels = list(map(ir.Qrel, queries, lists.document_ids(), lists.labels.astype(int).tolist()))
    ranking = predict(trained, trained / "test.txt", tmp_path / "run", "--output_format=trec")
    measures = {"ndcg_10": ir.nDCG(gains={0: 0, 1: 1, 2: 3}) @ 10, "mrr": ir.RR, "map": ir.AP}
    theirs = ir.calc_aggregate(measures.values(), qrels, list(ir.read_trec_run(str(ranking))))
    for name, measure in measures.items():
        assert ours[name] == pytest.approx(theirs[measure], abs=1e-6)


def test_one_seed_and_one_data_set_give_one_result_in_any_format(trained, tmp_path):
    elwc = writers.write_elwc(tmp_path / "train", read_lists(str(trained / "train.txt")), "GZIP")
    flags = [
        f"--flagfile={trained}/flags",
        f"--train_input_pattern={elwc}",
        f"--model_dir={tmp_path}/model",
    ]
    assert main(["train", *flags]) == 0
    assert (tmp_path / "model/metrics.json").read_text() == (
        trained / "model/metrics.json"
    ).read_text()


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--strategy=mirrord", "Did you mean 'mirrored'?"),
        ("--train_input_pattern={}/absent*", "absent*"),
        ("--train_input_pattern={}/empty.txt", "empty.txt"),
        ("--valid_input_pattern={}/broken.txt", "line 2"),
        ("--loss=softmax", "Did you mean 'softmax_loss'?"),
        ("--learning_rate=0.5", "--learning_rate was 0.003 and is 0.5"),
        ("--num_train_steps=50", "--num_train_steps"),
        ("--hidden_layer_dims=8,x", "hidden_layer_dims"),
        ("--dropout=1", "--dropout must be"),
        ("--eval_device=GPU:7", "no device 'GPU:7'"),
        ("--no_such_flag", "no_such_flag"),
        ("", "TF_CONFIG"),
    ],
)
def test_bad_input_is_one_message_and_overwrites_nothing(
    trained, tmp_path, capsys, monkeypatch, flag, message
):
    def files():
        return {path: path.stat().st_mtime_ns for path in (trained / "model").rglob("*")}

    (tmp_path / "empty.txt").touch()
    (tmp_path / "broken.txt").write_text("1 qid:1 1:0.5\n0 qid:1 1:zero\n")
    if not flag:
        monkeypatch.setenv("TF_CONFIG", "{not json")
    before, given = files(), [flag.format(tmp_path)] if flag else []
    assert (
        main(["train", f"--flagfile={trained}/flags", f"--model_dir={trained}/model", *given]) == 2
    )
    assert message in capsys.readouterr().err
    assert files() == before


def test_predict_keeps_its_input_and_writes_through_a_link(trained, tmp_path, capsys, monkeypatch):
    flags = [f"--model_dir={trained}/model", "--input_pattern=~/train.txt, ~/test.txt"]
    monkeypatch.setenv("HOME", str(trained))
    for name in ("./test.txt", "train.txt.query"):
        assert main(["predict", *flags, f"--output={trained}/{name}"]) == 2
        assert "one of the input files" in capsys.readouterr().err
    assert main(["predict", *flags, "--model_dir=unknown://model", f"--output={tmp_path}/o"]) == 2
    (tmp_path / "link").symlink_to(tmp_path / "target")
    predict(trained, trained / "test.txt", tmp_path / "link")
    assert len((tmp_path / "target").read_text().split()) == 240


def test_a_feature_of_letor_text_is_a_baseline_by_its_number(trained, capsys):
    flags = [f"--model_dir={trained}/model", f"--input_pattern={trained}/test.txt"]
    assert main(["evaluate", *flags, "--baseline_feature=2"]) == 0
    lists = read_lists(str(trained / "test.txt"))
    features, labels = lists.batch(range(len(lists)))
    expected = ndcg_score(2**labels - 1, features[:, :, 1], k=10)
    assert re.search(f"feature 2\n.*\n.*\n  ndcg_10  {expected:.4f} ", capsys.readouterr().out)


def test_a_baseline_may_be_a_feature_that_num_features_left_out(tmp_path, capsys):
    lines = (f"{n % 2} qid:{n // 2} 1:{n} 2:{1 - n % 2} 3:1 4:{n % 2}\n" for n in range(8))
    (tmp_path / "data").write_text("".join(lines))
    model, data = f"--model_dir={tmp_path}/model", f"input_pattern={tmp_path}/data"
    assert main(["train", model, f"--train_{data}", "--num_features=1", "--num_epochs=1"]) == 0
    assert main(["evaluate", model, f"--{data}", "--baseline_feature=4"]) == 0
    assert "feature 4\n  ndcg_1   1.0000" in capsys.readouterr().out
    assert main(["evaluate", model, f"--{data}", "--baseline_feature=bm25"]) == 2
    assert "LETOR text has no names" in capsys.readouterr().err


def test_one_high_index_adds_one_input_to_the_model(trained, tmp_path):
    (tmp_path / "wide").write_text((trained / "test.txt").read_text() + " 20000:1\n")
    flags = [f"--train_input_pattern={tmp_path}/wide", f"--model_dir={tmp_path}/model"]
    assert main(["train", *flags, "--num_epochs=1"]) == 0
    model = tf.saved_model.load(str(tmp_path / "model/export/latest_model"))
    assert model.layers[0][0].shape == (5, 256)
    lists = read_lists(str(tmp_path / "wide"))
    served = model.signatures["dense"](inputs=lists.batch(range(len(lists)))[0])["outputs"]
    scores = np.loadtxt(predict(tmp_path, tmp_path / "wide", tmp_path / "scores"))
    np.testing.assert_allclose(np.ravel(served), scores[lists.positions], atol=1e-5)


@pytest.mark.system
def test_a_pairwise_loss_validates_on_a_query_of_20000_documents(trained, tmp_path):
    lines = (f"{n % 3} qid:{min(n // 9, 31)} 1:{n % 7}e-7\n" for n in range(20_279))
    (tmp_path / "long").write_text("".join(lines))
    flags = [f"--flagfile={trained}/flags", f"--valid_input_pattern={tmp_path}/long"]
    flags += ["--loss=pairwise_hinge_loss", "--num_epochs=1", f"--model_dir={tmp_path}"]
    assert main(["train", *flags]) == 0
    assert json.loads((tmp_path / "metrics.json").read_text())["valid"]["documents"] == 20_279


def test_predict_without_a_model_says_so(tmp_path, capsys):
    assert (
        main(["predict", f"--model_dir={tmp_path}", "--input_pattern=x", f"--output={tmp_path}/o"])
        == 2
    )
    assert "no exported ranker" in capsys.readouterr().err


@pytest.mark.parametrize(
    "command", ["", "train", "evaluate", "predict", "launch", "doctor", "bench"]
)
def test_help_does_not_import_tensorflow(command):
    output = run(
        [sys.executable, "-X", "importtime", "-m", "strategy_utils", *command.split(), "--help"]
    )
    assert "usage: strategy-utils" in output
    assert not [line for line in output.splitlines() if line.split()[-1:] == ["tensorflow"]]
