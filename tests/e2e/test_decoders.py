"""Small decoders with the inputs and outputs of Optimum's exports."""

import functools
import shlex

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import castguard
from castguard import InputError
from castguard.base.options import Options
from castguard.commands.cli.main import main
from castguard.data.rollout import find_decoder
from castguard.graph.model_file import ModelFile
from castguard.targets.tensorrt.profile import profile_of, resolve_profiles
from castguard.targets.tensorrt.shapes import Profile
from graphs import FP16, FP32, graph_of, model_of, nodes_of, rows, types_of, weights

TABLES = {
    "E": weights(1, 16, (300, 32)),
    "Q": weights(2, 8, (64, 32)),
    "U": weights(3, 4, (32, 300)),
    "one": np.array([1]),
}


def renamed(model):
    """The text syntax takes no dots in a name."""
    graphs = [model.graph, *(a.g for node in nodes_of(model.graph) for a in node.attribute)]
    for graph in graphs:
        for info in (*graph.input, *graph.output):
            info.name = info.name.replace("__", ".")
        for node in graph.node:
            for names in (node.input, node.output):
                names[:] = [name.replace("__", ".") for name in names]
    return model


def decoder_only(**tables):
    text = """(int64[B,S] input_ids, int64[B,T] attention_mask, int64[B,S] position_ids, float[B,1,P,32] past_key_values__0__key)
        => (float[B,S,300] logits, float[B,1,T,32] present__0__key) {
        e = Gather(E, input_ids) p = Gather(Q, position_ids) x = Add(e, p) h = Unsqueeze(x, one) k = MatMul(h, W)
        present__0__key = Concat<axis=2>(past_key_values__0__key, k) c = Squeeze(present__0__key, one) t = Transpose<perm=[0,2,1]>(c)
        s = MatMul(x, t) f = Cast<to=1>(attention_mask) m = Unsqueeze(f, one) u = Mul(s, m) a = Softmax(u) o = MatMul(a, c)
        r = Add(o, x) logits = MatMul(r, U) }"""
    return renamed(model_of(text, **TABLES | {"W": weights(4, 0.2)} | tables))


def prompt(length=3, past=0):
    return {
        "input_ids": np.arange(5, 5 + length)[None],
        "attention_mask": np.ones((1, past + length), np.int64),
        "position_ids": np.arange(past, past + length)[None],
        "past_key_values.0.key": rows(shape=(1, 1, past, 32)),
    }


def merged():
    """As in Optimum's, the branch with a cache returns a placeholder for the encoder's."""

    def branch(n, own, cross, returned):
        return f"""b{n} () => (float[B,S,300] l{n}, float[B,1,T,32] d{n}, float[B,1,F,32] c{n}, float[B,1,S,T] a{n}) {{
            x{n} = Gather(E, input_ids) h{n} = Unsqueeze(x{n}, one) k{n} = MatMul(h{n}, W) d{n} = {own} z{n} = {cross} c{n} = {returned}
            t{n} = Transpose<perm=[0,1,3,2]>(d{n}) s{n} = MatMul(h{n}, t{n}) a{n} = Softmax(s{n}) o{n} = MatMul(a{n}, d{n})
            m{n} = ReduceMean(z{n}, two) u{n} = Add(o{n}, m{n}) v{n} = Add(u{n}, h{n}) r{n} = Squeeze(v{n}, one) l{n} = MatMul(r{n}, U) }}"""

    cached = branch(1, "Concat<axis=2>(past_key_values__0__decoder__key, k1)", "Neg(past_key_values__0__encoder__key)", "Identity(nothing)")  # fmt: skip
    first = branch(0, "Identity(k0)", "Neg(filled)", "Identity(filled)")
    first = first.replace("x0 =", "g = Unsqueeze(encoder_hidden_states, one) filled = MatMul(g, V) x0 =")  # fmt: skip
    text = f"""(int64[B,S] input_ids, float[B,L,32] encoder_hidden_states, float[B,1,P,32] past_key_values__0__decoder__key,
        float[B,1,F,32] past_key_values__0__encoder__key, bool[1] use_cache_branch)
        => (float[B,S,300] logits, float[B,1,T,32] present__0__decoder__key, float[B,1,F,32] present__0__encoder__key, float[B,1,S,T] attention) {{
        logits, present__0__decoder__key, present__0__encoder__key, attention = If(use_cache_branch) <then_branch = {cached}, else_branch = {first}> }}"""
    tables = {name: TABLES[name] for name in ("E", "U", "one")} | {"W": weights(4, 0.2)}
    return renamed(model_of(text, two=np.array([2]), nothing=rows(shape=(0, 1, 1, 32)), **tables))


START = {
    "input_ids": np.array([[7, 8, 9]]),
    "encoder_hidden_states": rows(shape=(1, 10, 32)),
    "past_key_values.0.decoder.key": rows(shape=(1, 1, 0, 32)),
    "past_key_values.0.encoder.key": rows(shape=(1, 1, 0, 32)),
    "use_cache_branch": np.array([False]),
}


def decode_of(report):
    return report.stages[-1].checks[0].decode


def test_a_step_takes_the_chosen_token_and_advances_all_that_counts():
    text = """(int64[B,S] input_ids, int64[B,T] attention_mask, int64[B,S] position_ids, int32[B] seqlens_k, int32 total_sequence_length,
        int32 past_sequence_length, float[B,1,P,2] past_key_0) => (float[B,S,3] logits, float[B,1,T,2] present_key_0) {
        logits = Identity(past_key_0) present_key_0 = Concat<axis=2>(past_key_0, past_key_0) }"""
    graph = graph_of(text.replace("logits = Identity(past_key_0)", "logits = Gather(W, input_ids)"), W=rows(shape=(9, 3)))  # fmt: skip
    feed = {
        "input_ids": np.array([[4, 5]]),
        "attention_mask": np.array([[0, 1]]),
        "position_ids": np.array([[1, 0]]),
        "seqlens_k": np.array([1], np.int32),
        "total_sequence_length": np.array(2, np.int32),
        "past_sequence_length": np.array(0, np.int32),
        "past_key_0": np.zeros((1, 1, 0, 2)),
    }
    outputs = {"logits": np.array([[[9, 0, 0], [0, 0, 9]]]), "present_key_0": np.ones((1, 1, 2, 2))}
    after = find_decoder(graph, {}).next_feed(feed, outputs)
    assert after.pop("past_key_0") is outputs["present_key_0"]
    assert {name: values.tolist() for name, values in after.items()} == {
        "input_ids": [[2]],
        "attention_mask": [[0, 1, 1]],
        "position_ids": [[1]],
        "seqlens_k": [2],
        "total_sequence_length": 3,
        "past_sequence_length": 2,
    }


def test_a_decoder_is_decoded_without_flags_and_keeps_the_types_of_its_caches(convert):
    run = convert(decoder_only(), [prompt(1, past=9), prompt()])
    row, advice = decode_of(run.report), run.report.cache_advice
    assert (row.agreeing, row.tokens, row.longest_cache) == (33, 33, 35)
    assert types_of(run.model)["present.0.key"] == FP32 and run.report.low_precision_share == 1
    state = dict([shlex.split(advice[advice.index("--state") :].split(" makes")[0])[1].split("=")])
    assert state == {"present.*": "past_key_values.*"}
    lowered = convert(decoder_only(), [prompt()], state=state, state_steps=2)
    assert types_of(lowered.model)["present.0.key"] == FP16 and not lowered.report.cache_advice


def test_a_decode_ends_at_the_stated_length_or_where_the_model_does(convert):
    assert decode_of(convert(decoder_only(), [prompt()], max_length=10).report).longest_cache == 10
    report = convert(decoder_only(), [prompt(60)]).report
    assert report.passed and decode_of(report).longest_cache == 64
    assert any("stops after 4 steps" in warning for warning in report.warnings)


def test_a_merged_decoder_is_converted_from_a_prompt_alone(convert):
    # Without a step to measure, nothing would bound the caches that the second branch multiplies.
    run = convert(merged(), [START])
    assert run.report.data.samples == 2 and "range unknown" not in run.kept.values()
    assert decode_of(run.report).longest_cache == 35
    types = types_of(run.model)
    assert {types[n.output[0]] for n in nodes_of(run.model.graph) if n.op_type == "MatMul"} == {
        FP16
    }
    for want, got in zip(*(ReferenceEvaluator(m).run(None, START) for m in (merged(), run.model)), strict=True):  # fmt: skip
        np.testing.assert_allclose(got, want, atol=0.1, strict=True)


def test_saved_outputs_of_a_merged_decoder_cover_its_prompts_alone():
    prompts = [START, START | {"input_ids": np.array([[4, 2]])}]
    saved = [{"logits": ReferenceEvaluator(merged()).run(["logits"], p)[0]} for p in prompts]
    options = {"calib": prompts, "backends": ["simulate"]}
    assert castguard.check(None, merged(), reference_outputs=saved, **options).passed
    saved[1]["logits"] *= -1
    assert not castguard.check(None, merged(), reference_outputs=saved, **options).passed
    with pytest.raises(InputError, match="has 4 records, but the data has 2 samples"):
        castguard.check(None, merged(), reference_outputs=saved * 2, **options)


def test_fp16_caches_pass_through_a_merged_decoder_without_casts(convert):
    run = convert(merged(), [START], state={"present.*": "past_key_values.*"}, state_steps=3)
    types = types_of(run.model)
    assert {types[name] for name in types if name.endswith(".key")} == {FP16}
    casts = [node for node in nodes_of(run.model.graph) if node.op_type == "Cast"]
    # The encoder's states go down, and each branch's logits and attention go up.
    assert sorted(types[node.output[0]] for node in casts) == [FP32] * 4 + [FP16]


@pytest.mark.parametrize("cache", ["d1", "c0"], ids=["own", "encoder"])
def test_check_fails_a_candidate_whose_caches_only_later_steps_read(tmp_path, cache):
    onnx.save(candidate := merged(), tmp_path / "fp32.onnx")
    for attribute in candidate.graph.node[0].attribute:
        for output in (each for each in attribute.g.output if each.name == cache):
            attribute.g.node.append(onnx.helper.make_node("Neg", [cache], ["wrong"]))
            output.name = "wrong"
    onnx.save(candidate, tmp_path / "candidate.onnx")
    paths = tmp_path / "fp32.onnx", tmp_path / "candidate.onnx"
    options = {"ignore_output": ["present"], "state": {"present.*": "past_key_values.*"}}
    report = castguard.check(*paths, [START], backends=["simulate"], probes=False, **options)
    row = report.checks[0].decode
    assert not report.passed and row.agreeing < 33 and row.lead > 0
    assert row.first_difference >= {"d1": 2, "c0": 1}[cache]


def lengths(profile):
    names = {"input_ids": 1, "past_key_values.0.key": 2, "attention_mask": 1}
    return [tuple(end[axis] for end in profile.shapes[name]) for name, axis in names.items()]


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({}, [[(1, 1, 3), (0, 10, 20), (1, 11, 23)]]),
        ({"max_shapes": {"past_key_values.0.key": (1, 1, 50, 32)}}, [[(1, 1, 3), (0, 10, 50), (1, 11, 53)]]),
        ({"max_shapes": {"attention_mask": (1, 40)}}, [[(1, 1, 3), (0, 10, 37), (1, 11, 40)]]),
        ({"max_length": 64}, [[(1, 32, 64), (0, 0, 0), (1, 32, 64)], [(1, 1, 1), (1, 32, 63), (2, 33, 64)]]),
    ],
)  # fmt: skip
def test_the_lengths_of_a_profile_add_up(options, wanted):
    graph = ModelFile(decoder_only()).graph
    seen = profile_of([prompt(), prompt(1, past=20)])
    assert list(map(lengths, resolve_profiles(graph, Options(**options), seen))) == wanted
    if "max_length" in options:
        assert list(map(lengths, resolve_profiles(graph, Options(**options), Profile({}, {})))) == wanted  # fmt: skip


def test_a_length_is_refused_for_another_kind_of_model(cli):
    status, _, error = cli("--max-length", "64")
    assert status == 2 and "is for a decoder" in error
    with pytest.raises(InputError, match="Give 2 or more"):
        Options(max_length=1)


@pytest.mark.needs("tensorrt_rtx")
def test_a_merged_decoder_builds_for_a_prompt_and_for_steps_by_the_printed_line(convert, workspace):
    run = convert(merged(), [START], max_length=48, state_steps=2, backends=["tensorrt-rtx"], verify="final")  # fmt: skip
    check = run.report.stages[-1].checks[1]
    assert not check.is_failure and check.profile_warning is None
    assert "--profile=1" in run.report.commands["trtexec"]
    assert main(shlex.split(run.report.commands["castguard"])[1:]) == 0
    (engine,) = castguard.read_bundle("model.bundle").manifest.engines
    assert engine.profile["input_ids"].max == [1, 48]
    assert engine.other_profiles[0]["past_key_values.0.decoder.key"].max == [1, 1, 47, 32]


def with_names(model, rename):
    """Return the model and a function for its feeds, with its tensors renamed."""
    for graph in [model.graph, *(a.g for node in nodes_of(model.graph) for a in node.attribute)]:
        for info in (*graph.input, *graph.output):
            info.name = rename(info.name)
        for node in graph.node:
            for names in (node.input, node.output):
                names[:] = map(rename, names)
    return model, lambda feed: {rename(name): values for name, values in feed.items()}


@pytest.mark.parametrize(
    "names", [("past_key_values.layers.0.keys", "cache.layers.0.keys"), ("memory", "grown")]
)
def test_caches_are_found_whatever_their_names(convert, names):
    new = dict(zip(("past_key_values.0.key", "present.0.key"), names, strict=True))
    model, feed = with_names(decoder_only(), lambda name: new.get(name, name))
    report = convert(model, [feed(prompt())], max_length=8).report
    assert decode_of(report).longest_cache == 8 and report.profile[names[0]].max == [1, 1, 7, 32]


def test_the_encoders_caches_are_told_from_the_decoders_by_the_graph():
    def rename(name):
        words = {"past_key_values": "in", "present": "out", "decoder.": "p.", "encoder.": "q."}
        return functools.reduce(lambda text, pair: text.replace(*pair), words.items(), name)

    decoder = find_decoder(ModelFile(with_names(merged(), rename)[0]).graph, {})
    assert decoder.caches == {"out.0.p.key": "in.0.p.key"}
    assert decoder.encoder_caches == {"out.0.q.key": "in.0.q.key"}


def test_a_fused_attention_pairs_its_caches_in_order():
    text = """(int64[B,S] input_ids, float[B,1,S,T] bias, float[B,1,P,32] a, float[B,1,P,32] b)
        => (float[B,1,S,32] logits, float[B,1,T,32] d, float[B,1,T,32] c) {
        e = Gather(E, input_ids) h = Unsqueeze(e, one) logits, c, d = Attention(h, h, h, bias, a, b) }"""
    decoder = find_decoder(ModelFile(model_of(text, opset=23, **TABLES)).graph, {})
    assert decoder.pairs == {"c": "a", "d": "b"} and decoder.axes("encoder") == []


@pytest.mark.parametrize(("op", "is_decoder"), [("Identity", True), ("Softmax", False)])
def test_a_model_that_only_reads_a_prompt_gives_caches_and_not_attention_weights(op, is_decoder):
    text = f"""(int64[B,S] input_ids) => (float[B,S,300] logits, float[B,1,S,32] extra) {{
        e = Gather(E, input_ids) h = Unsqueeze(e, one) extra = {op}(h) logits = MatMul(e, U) }}"""
    assert (find_decoder(ModelFile(model_of(text, **TABLES)).graph, {}) is not None) == is_decoder


@pytest.mark.parametrize("head_size", ["32", "kv_cache_dim"])
def test_an_axis_that_cannot_vary_is_not_called_pinned(convert, head_size):
    dims = (model := decoder_only()).graph.input[3].type.tensor_type.shape.dim
    dims[1].dim_param, dims[3].dim_param = "1", head_size
    report = convert(model, [prompt()], max_length=8).report
    (warning,) = (text for text in report.warnings if "pins" in text)
    assert "pins 'B=1', which" in warning


def test_the_encoders_tokens_share_the_range_of_its_caches():
    text = """(int64[B,L] input_ids, int64[B,S] decoder_input_ids, float[B,1,P,32] own, float[B,1,L,32] cross)
        => (float[B,S,300] logits, float[B,1,T,32] grown, float[B,1,L,32] same) {
        e = Gather(E, decoder_input_ids) h = Unsqueeze(e, one) grown = Concat<axis=2>(own, h)
        same = Identity(cross) logits = MatMul(e, U) }"""
    graph = ModelFile(model_of(text, **TABLES)).graph
    shapes = {
        "input_ids": (1, 7),
        "decoder_input_ids": (1, 2),
        "own": (1, 1, 0, 32),
        "cross": (1, 1, 7, 32),
    }
    seen = profile_of([{name: np.zeros(shape) for name, shape in shapes.items()}])
    (profile,) = resolve_profiles(graph, Options(max_shapes={"input_ids": (1, 20)}), seen)
    assert [end[2] for end in profile.shapes["cross"]] == [7, 7, 20]
    assert [end[1] for end in profile.shapes["input_ids"]] == [7, 7, 20]
