"""The embedded server's parts: long requests in pieces, a graph's errors, and changed versions."""

import json
import random
import shutil

import grpc
import numpy as np
import pytest
import tensorflow as tf
from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc
from tensorflow_serving.apis.model_pb2 import ModelSpec

import exporters
from exporters.formats import models_config
from exporters.serving import json_answers, json_tensors, long_json, running
from exporters.serving.models import Models
from tests.exporters.test_serving import channel, post
from tests.outsiders import serving
from tests.toy_policies import Adder, Multiplier

Invalid = tf.errors.InvalidArgumentError


def loaded(base):
    models = Models(lambda: models_config.parse(models_config.text_for("toy", str(base), ())))
    models.poll()
    return models


@pytest.fixture(scope="module")
def adder(tmp_path_factory):
    exporters.export_policy(Adder(), base := tmp_path_factory.mktemp("adder"))
    return loaded(base)


def answer(models, request):
    request = json_tensors.parse(json.dumps(request).encode())
    target = models.find(ModelSpec(name="toy", signature_name=request.get("signature_name")))
    outputs = target.predict(json_tensors.inputs(request, target))
    return json.loads("".join(json_answers.write(outputs, "instances" in request)))


def any_json(draw, depth=0):
    kind = draw.randrange(3 if depth < 4 else 1) if depth else draw.randrange(1, 3)
    if not kind:
        return draw.choice([0, -1.5, True, None, "", '\\"],:{', "\\", "é[", "a" * 30])
    items = [any_json(draw, depth + 1) for _ in range(draw.randrange(5))]
    return items if kind == 1 else {f'{n}":,\\': item for n, item in enumerate(items)}


def whole(value):
    if isinstance(value, long_json.LongList):
        return [whole(item) for piece in long_json.pieces(value) for item in piece]
    if isinstance(value, long_json.LongObject):
        return {key: whole(x) for piece in long_json.pieces(value) for key, x in piece.items()}
    return value


@pytest.mark.slow
@pytest.mark.parametrize("piece", [1, 7, 40])
def test_json_in_pieces_is_read_and_refused_as_it_would_be_whole(monkeypatch, piece):
    monkeypatch.setattr(long_json, "PIECE", piece)
    draw = random.Random(piece)
    for _ in range(3000):
        text = json.dumps(any_json(draw), indent=draw.choice([None, 1]), ensure_ascii=False)
        for _ in range(draw.randrange(3)):
            at = draw.randrange(len(text) + 1)
            text = text[:at] + draw.choice(["", *'[]{},:"\\ 1']) + text[at + draw.randrange(2) :]
        try:
            expected = json.loads(text)
        except ValueError:
            with pytest.raises(Invalid, match="JSON parse error"):
                long_json.read(text.encode())
        else:
            assert whole(long_json.read(text.encode())) == expected, text


@pytest.mark.parametrize("item", ["0", "[[[[0]]]]", '{"a":{}}', '"ab"'])
def test_no_long_text_is_parsed_at_once(monkeypatch, item):
    lengths, loads = [], json.loads
    monkeypatch.setattr(json, "loads", lambda text: lengths.append(len(text)) or loads(text))
    items = ",".join([item] * long_json.PIECE)
    long_json.read(f'{{"inputs": {{"a": [[{items}], [{items}]]}}}}'.encode())
    assert max(lengths) <= long_json.PIECE + 2


def adder_rows(count):
    draw = random.Random(0)
    return [
        {
            "observation/step": draw.randrange(-2, 3),
            "observation/weight": draw.random(),
            "action_mask": [True, draw.random() < 0.5, True],
            "state/sum": [draw.random()],
        }
        for _ in range(count)
    ]


@pytest.mark.parametrize("piece", [1, 5, 300])
def test_the_size_of_the_pieces_changes_no_answer(adder, monkeypatch, piece):
    rows = adder_rows(23)
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    requests = [
        {"instances": rows},
        {"unused": [[1, 2]], "inputs": {"unused": {"a": 1}} | columns},
        {"signature_name": "describe", "instances": [0, 0, 0]},
        {"signature_name": "get_initial_state", "inputs": 7},
    ]
    expected = [answer(adder, request) for request in requests]
    for module, name in [(long_json, "PIECE"), (json_answers, "PIECE"), (running, "_ROWS")]:
        monkeypatch.setattr(module, name, piece)
    assert [answer(adder, request) for request in requests] == expected
    for wrong, cause in [
        ({"state/sum": [1, 2]}, "state/sum is ragged"),
        ({"state/sum": 1}, "state/sum is ragged"),
        ({"state/sum": [{"a": [1]}]}, "must hold numbers"),
        ({"other": 1}, "Extra input: other"),
    ]:
        with pytest.raises(Invalid, match=cause):
            answer(adder, {"instances": [*rows, rows[0] | wrong]})
    with pytest.raises(Invalid, match="one batch size"):
        answer(adder, {"inputs": columns | {"state/sum": columns["state/sum"][1:]}})


def test_a_network_gets_a_long_request_in_parts(adder, monkeypatch):
    model, sizes = adder.find(ModelSpec(name="toy")).model, []
    call = model.call
    monkeypatch.setattr(model, "call", lambda s, x: sizes.append(len(x["state/sum"])) or call(s, x))
    assert len(answer(adder, {"instances": adder_rows(2500)})["predictions"]) == 2500
    assert sizes == [1024, 1024, 452]


@pytest.mark.parametrize(
    "request_",
    [
        {"instances": adder_rows(1000)},
        {"instances": adder_rows(3000)},
        {"signature_name": "describe", "inputs": [0] * 100},
        {"signature_name": "get_initial_state", "inputs": 1001},
    ],
)
def test_an_answer_has_a_limit(adder, monkeypatch, request_):
    monkeypatch.setattr(running, "LARGEST_ANSWER", 1000)
    with pytest.raises(Invalid, match="Send fewer rows"):
        answer(adder, request_)


@pytest.mark.slow
def test_an_assertion_in_the_graph_is_the_clients_error(tmp_path):
    def below_a_million(observation):
        largest = tf.reduce_max(observation)
        data = ["The input [observation] is too large. Received:", largest]
        with tf.control_dependencies([tf.raw_ops.Assert(condition=largest < 1e6, data=data)]):
            return tf.identity(observation)

    exporters.export_policy(Multiplier(change=below_a_million), tmp_path / "toy")
    message = "The input [observation] is too large. Received: 2e+06"
    request = predict_pb2.PredictRequest(model_spec={"name": "toy"})
    request.inputs["observation"].CopyFrom(tf.make_tensor_proto(np.float32([[0, 2e6]])))
    with serving(tmp_path / "toy") as server, channel(server) as connection:
        assert post(server.rest, {"inputs": [[0, 2e6]]}) == (400, {"error": message})
        reply = post(server.rest, {"inputs": [[0, 0]] * 1500 + [[0, 2e6]]})
        assert reply == (400, {"error": f"{message} (in rows 1024 to 1500)"})
        with pytest.raises(grpc.RpcError) as caught:
            prediction_service_pb2_grpc.PredictionServiceStub(connection).Predict(request, 30)
    assert (caught.value.code().name, caught.value.details()) == ("INVALID_ARGUMENT", message)


def test_a_version_whose_files_have_changed_is_refused(tmp_path):
    policy, base = Multiplier(2.0), tmp_path / "base"
    saver = exporters.PolicySaver(policy)
    saver.export(base)
    models = loaded(base)
    policy.factor.assign(3.0)
    saver.export(base)
    shutil.copytree(base / "2" / "variables", tmp_path / "variables")
    # These weights are whole and fit the graph, so TensorFlow would load them.
    shutil.copytree(base / "1" / "variables", base / "2" / "variables", dirs_exist_ok=True)
    models.poll()
    new, old = models.status(ModelSpec(name="toy")).model_version_status
    assert (new.state, old.state) == (new.END, old.AVAILABLE)
    assert "variables" in new.status.error_message
    assert models.find(ModelSpec(name="toy")).spec.version.value == 1
    shutil.copytree(tmp_path / "variables", base / "2" / "variables", dirs_exist_ok=True)
    models.poll()
    assert answer(models, {"inputs": [[1, 1]]}) == {"outputs": [[3, 3]]}
