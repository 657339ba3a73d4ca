from functools import partial

import pytest
from transformers import AutoConfig

import tracegym
from tests import tiny
from tests.engine.vllm.games import QUICK, YES_OR_NO, Even, gap, terse
from tests.engine.vllm.standin import TRAINING, UPDATING
from tracegym import InfraError, InputError, TracegymWarning
from tracegym.core.settings import GRPOSettings
from tracegym.engine.vllm.probes import PROMPT
from tracegym.engine.vllm.publishing import publishing, served_name
from tracegym.engine.vllm.serving import served
from tracegym.pipeline.agents import AgentSettings
from tracegym.pipeline.grpo import GRPOOptions
from tracegym.pipeline.resuming import inputs_hash
from tracegym.trainers.policy import Policy


@pytest.fixture
def pair(serve, base, tmp_path):
    """A policy that publishes to two servers."""
    settings, servers = GRPOSettings(lora_rank=4, precision="fp32"), [serve(), serve()]
    policy = Policy.load(base, settings)
    with (
        served(base, AgentSettings(vllm=",".join(each.url for each in servers)), settings) as model,
        publishing(policy, model, tmp_path),
    ):
        yield policy, model, servers


@pytest.mark.heavy
def test_each_update_is_served_under_a_new_name_and_none_is_left(serve, base, tmp_path):
    server, store, out = serve(), tmp_path / "traces.db", tmp_path / "out"
    held = []
    checkpoint = tracegym.train_grpo(
        base,
        Even,
        out=out,
        store=store,
        vllm=server.url,
        steps=3,
        learning_rate=0.002,
        beta=0.01,  # so that every step updates
        on_step=lambda *_: held.append(len(server.networks) - 1),
        **QUICK,
    )
    runs = list(tracegym.Store(store).trajectories())
    assert {(run.tags["step"], run.steps[0].policy_version) for run in runs} == {("1", 0), ("2", 1), ("3", 2)}
    assert [name.rpartition("-")[2] for name in server.loaded] == ["trial", "0", "1", "2", "3"]
    assert all(step["sampler_gap"] < 1e-3 for step in checkpoint.recipe[-1].history)
    assert held == [1, 1, 1]
    assert list(server.networks) == [base]
    assert not list(out.glob(".*"))


def test_the_servers_have_the_trainers_probabilities_only_after_a_publish(pair):
    policy, model, _ = pair
    with pytest.raises(InputError, match=r"policy\.publish"):
        gap(policy, model)
    policy.publish()
    with policy.model.updating():
        tiny.nudge(policy.network, 0.1)
    assert gap(policy, model)[1] > 0.01
    policy.publish()
    assert gap(policy, model) == (1, pytest.approx(0, abs=1e-4))
    assert gap(policy, model, response_format=YES_OR_NO) == (1, pytest.approx(0, abs=1e-4))


def test_a_server_that_missed_an_update_gets_it_before_it_answers(pair):
    policy, model, servers = pair
    policy.publish()
    with policy.model.updating():
        tiny.nudge(policy.network, 0.1)
    servers[0].faults = [503]
    with pytest.warns(TracegymWarning, match="goes on with the other servers"):
        policy.publish()
    servers[1].close()
    assert gap(policy, model) == (1, pytest.approx(0, abs=1e-4))
    servers[0].close()
    with pytest.raises(InfraError, match="resume the run"):
        policy.publish()


@pytest.mark.parametrize(
    ("flags", "variables", "options", "remedy"),
    [
        ("--enable-lora", UPDATING, {}, "--logprobs-mode processed_logprobs"),
        (TRAINING, {}, {}, "VLLM_ALLOW_RUNTIME_LORA_UPDATING=True"),
        ("--logprobs-mode processed_logprobs", UPDATING, {}, "--enable-lora"),
        (TRAINING, UPDATING, {"lora_rank": 20}, "--max-lora-rank 32"),
        (f"{TRAINING} --lora-target-modules none", UPDATING, {}, "without --lora-target-modules"),
        (f"{TRAINING} --max-model-len 64", UPDATING, {"context": 128}, "--max-model-len 128"),
        (f"{TRAINING} --max-model-len 16", UPDATING, {}, "--max-model-len above max_tokens"),
        (TRAINING, UPDATING, {"lora_rank": 0}, "VLLM_SERVER_DEV_MODE=1.*--weight-transfer-config"),
    ],
)
def test_a_server_set_up_wrongly_is_found_before_any_rollout(
    flags, variables, options, remedy, serve, base, tmp_path
):
    server = serve(flags, variables)
    with pytest.raises(InputError, match=remedy):
        tracegym.train_grpo(base, Even, out=tmp_path, vllm=server.url, **QUICK | options)
    assert all(body["prompt"] == PROMPT for body in server.requests)
    assert (list(server.networks), list(tmp_path.iterdir())) == ([base], [])


def test_a_server_with_other_weights_is_refused_unless_it_has_their_name(serve, base, tmp_path):
    copy = terse(tmp_path / "copy")
    for work, out in ((tracegym.train_grpo, "out"), (partial(tracegym.evaluate, tasks=2), "eval.json")):
        with pytest.raises(InputError, match=f"has the model {copy}, not {base}"):
            work(model=base, benchmark=Even, out=tmp_path / out, vllm=serve(model=copy).url)
    named = serve(f"--served-model-name {base}", model=copy)
    assert tracegym.evaluate(Even, base, tasks=2, vllm=named.url).tasks == 2


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"parallel": "fsdp", "gpus": 2}, "GRPO needs vLLM"),
        ({"vllm": "start", "deterministic": True}, "deterministic or vllm"),
        ({"vllm": "start", "lora_rank": 0}, "vllm_gpus of 1 or more"),
        ({"vllm": "start", "temperature": 2.5}, "no temperature above 2"),
        ({"vllm": "yes"}, "neither start nor a URL"),
        ({"vllm": "start", "vllm_command": "vllm serve --api-key=x"}, "VLLM_API_KEY"),
        ({"vllm": "start", "vllm_command": "vllm 'serve"}, "quotes"),
        ({"vllm": "start", "vllm_command": "no-such-vllm serve"}, "Install vLLM"),
        ({"vllm": "start", "vllm_command": "true", "vllm_gpus": 999}, "gpus is 1 and vllm_gpus is 999"),
        ({"vllm": "start", "vllm_command": "true", "lora_rank": 513}, "Lower lora_rank"),
    ],
)
def test_settings_that_cannot_work_are_refused(options, remedy, base, tmp_path):
    with pytest.raises(InputError, match=remedy):
        tracegym.train_grpo(base, Even, out=tmp_path, **options)


def test_a_run_resumes_on_another_server(serve, base, tmp_path):
    first, second, steps = serve(), serve(), []

    def interrupt(_, step, __):
        steps.append(step)
        if steps == [1, 2]:
            raise KeyboardInterrupt

    options = {"out": tmp_path, "steps": 2, "resume": True, "on_step": interrupt, **QUICK}
    with pytest.raises(KeyboardInterrupt):
        tracegym.train_grpo(base, Even, vllm=first.url, **options)
    assert list(first.networks) == [base]
    tracegym.train_grpo(base, Even, vllm=second.url, **options)
    assert steps == [1, 2, 2]


def test_the_text_part_of_a_multimodal_model_gets_the_names_of_the_whole():
    whole, name = AutoConfig.for_model("qwen3_5"), "model.layers.0.mlp.up_proj.weight"
    text = whole.get_text_config()
    assert served_name(name, text, whole) == "model.language_model.layers.0.mlp.up_proj.weight"
    assert served_name("lm_head.weight", text, whole) == "lm_head.weight"
    assert served_name(name, text, text) == served_name(name, whole, whole) == name


def test_where_a_run_samples_is_no_part_of_its_inputs_and_its_context_is():
    def inputs(**options):
        return inputs_hash(GRPOOptions(**options), [])

    assert inputs() == inputs(vllm="start", vllm_command="mine serve", ray="local", gpus=2, parallel="fsdp")
    assert len({inputs(), inputs(context=64), inputs(qlora=True), inputs(importance_cap=3)}) == 4
