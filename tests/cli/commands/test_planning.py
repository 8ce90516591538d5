"""`trunkline doctor --model` recommends a deployment."""

import json
import shlex

import pytest
import transformers

from tests.support.plans import LLAMA_8B, LLAMA_70B, LLAMA_405B, doctor
from trunkline.commands.doctor.planning import candidates, question, search
from trunkline.commands.doctor.planning.cpu_ceilings import fit_ceilings
from trunkline.commands.doctor.planning.step_times import Demand
from trunkline.commands.worker import worker_config
from trunkline.main import parse_arguments
from trunkline_loadtest.bench.sweep.load import LatencyGoal
from trunkline_loadtest.errors import BenchError
from trunkline_loadtest.simulator.arrivals import simulate
from trunkline_loadtest.simulator.replica import Lengths
from trunkline_worker.telemetry.gpu_specs import find_gpu_spec

SHORT = "--prompt-tokens 200 --output-tokens 20"


def engine_of(plan):
    args = parse_arguments(shlex.split(plan["command"])[1:])
    return args, worker_config(args).engine


def test_prices_choose_the_card_and_the_command_runs_the_plan(tmp_path):
    flags = f"--rate 60 {SHORT} --ttft-p95 1s --itl-p95 80ms --json --price-per-hour h100=3 --price-per-hour L40S="
    cheap, dear = (doctor(tmp_path, LLAMA_8B, flags + price)[1]["plans"] for price in ("0.5", "2.9"))
    assert (cheap[0]["device"], dear[0]["device"]) == ("L40S", "H100")
    assert [each["cost_an_hour"] for each in cheap] == sorted(each["cost_an_hour"] for each in cheap)
    assert all(each["first_token_p95_seconds"] <= 1 and each["inter_token_p95_seconds"] <= 0.08 for each in cheap)
    best = cheap[0]
    assert best["cost_a_million_tokens"] == pytest.approx(best["devices"] * 0.5 / (3600 * 60 * 20) * 1e6)
    assert 60 / 0.8 <= best["capacity_requests_per_second"] * (1 + 1e-9) < best["saturation_requests_per_second"]
    args, engine = engine_of(best)
    assert (args.workers * engine.num_ranks, engine.itl_p95) == (best["devices"], 0.072)


def test_no_cheaper_plan_meets_the_targets(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    asked = question.Question(
        model=question.read_model(str(tmp_path)),
        lengths=Lengths(500, 8),
        rate=70,
        goal=LatencyGoal(first_token=0.3),
        prices={"L40S": 1, "A100": 1.3},
        quantizations=("",),
        memory_share=0.9,
    )
    found = candidates.gpu_candidates(asked, [find_gpu_spec("L40S"), find_gpu_spec("A100 SXM 80GB")])
    best = search.advise(asked, found).plans[0]
    cost = best.workers * best.candidate.cost
    cheaper = [(each, count) for each in found.fitting for count in range(1, 20) if count * each.cost < cost - 1e-9]
    assert len(cheaper) > 5
    for each, count in cheaper:
        loads = (70 / 0.8 / count, 0.3), (70 / count, 0.3 / 1.5)
        assert any(simulate(each.replica, rate, 300, give_up_after=most).first_token_p95 > most for rate, most in loads)


def test_a_plan_leaves_room_for_a_slower_first_token_even_at_a_low_rate(tmp_path):
    flags = f"--rate 0.1 {SHORT} --gpu L4 --gpu H100 --quantization none --json"
    small = doctor(tmp_path, LLAMA_8B, flags)[1]["plans"][0]
    target = round(1.2 * small["first_token_p95_seconds"], 3)
    plans = doctor(tmp_path, LLAMA_8B, f"{flags} --ttft-p95 {target}s")[1]["plans"]
    assert max(each["first_token_p95_seconds"] for each in plans) <= target / 1.5


def test_a_card_that_is_hard_to_settle_does_not_hide_the_next(tmp_path):
    flags = "--rate 10 --ttft-p95 500ms --itl-p95 50ms --gpu L4 --gpu L40S --gpu H100 --json"
    assert ("H100", 1) in [(each["device"], each["devices"]) for each in doctor(tmp_path, LLAMA_8B, flags)[1]["plans"]]


def test_with_no_rate_it_names_the_smallest_deployment_and_all_adds_the_table(tmp_path):
    status, text = doctor(tmp_path, LLAMA_70B, f"--gpu H100 --gpu L40S --quantization none {SHORT}", "70b.json")
    # 131 GiB of weights need two cards of 79 GiB, or four of 44.
    assert (status, "2 x H100: 1 worker of TP 2" in text, "4 x L40S: 1 worker of TP 4" in text) == (0, True, True)
    assert ("trunkline serve MODEL " in text, "estimates" in text, "full batch" in text) == (True, True, False)
    assert len(text.splitlines()) < 40
    assert "full batch" in doctor(tmp_path, LLAMA_8B, "--gpu L4 --context 100 --all")[1]


@pytest.mark.parametrize(
    ("config", "flags", "cause"),
    [
        (LLAMA_8B, "--rate 1 --ttft-p95 5ms --itl-p95 1s", "ttft-p95"),
        (LLAMA_8B, "--rate 1 --ttft-p95 9s --itl-p95 1ms", "itl-p95"),
        (LLAMA_8B, "--rate 1 --ttft-p95 5ms --itl-p95 1ms", "ttft-p95 and itl-p95"),
        (LLAMA_8B, "--rate 100000", "rate"),
        (LLAMA_405B, "--rate 1 --quantization none", "memory"),
    ],
)
def test_it_names_why_no_plan_works(tmp_path, config, flags, cause):
    status, report = doctor(tmp_path, config, f"{flags} --gpu L4 --json")
    assert (status, report["plans"], report["no_plan"]["cause"]) == (1, [], cause)
    assert cause.split()[0] in report["no_plan"]["message"]


def test_a_quantized_checkpoint_needs_fewer_cards_and_no_flag(tmp_path):
    awq = LLAMA_70B | {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}
    best = doctor(tmp_path, awq, f"--gpu H100 --rate 1 {SHORT} --json")[1]["plans"][0]
    assert (best["devices"], best["weights"], engine_of(best)[1].quantization) == (1, "awq", None)
    with pytest.raises(BenchError, match="quantized already, with awq"):
        doctor(tmp_path, awq, "--quantization fp8")


def test_one_stream_reads_only_its_experts(tmp_path):
    def gap(config):
        flags = f"--gpu B200 --quantization none --rate 0.01 {SHORT} --json"
        return doctor(tmp_path, config, flags)[1]["plans"][0]["inter_token_p95_seconds"]

    experts = LLAMA_8B | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
    assert gap(experts) == pytest.approx(gap(LLAMA_8B | {"intermediate_size": 2 * 14336}), rel=0.02)


def test_recurrent_layers_make_room_for_more_long_requests(tmp_path):
    def batch(interval):
        kinds = ["linear_attention" if (index + 1) % interval else "full_attention" for index in range(32)]
        config = transformers.AutoConfig.for_model("qwen3_5_text", num_hidden_layers=32, layer_types=kinds).to_dict()
        flags = "--gpu L40S --quantization none --rate 0.01 --prompt-tokens 30000 --output-tokens 8 --json"
        return engine_of(doctor(tmp_path, config, flags)[1]["plans"][0])[1].max_num_seqs

    assert batch(4) > 3 * batch(1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--prompt-tokens 8000 --output-tokens 500", "more than the model's 8192 positions"),
        ("--context 9000", "--context 9000 is more than"),
        ("--context 100 --output-tokens 5", "--output-tokens and --context"),
        ("--price-per-hour 2", "needs exactly one --gpu"),
        ("--gpu L4 --gpu H100 --price-per-hour L4=1", "--gpu H100 has no price"),
        ("--gpu L4 --price-per-hour H100=1", "names H100"),
        ("--price-per-hour L4=1 --price-per-hour l4=2", "two prices"),
        ("--device cpu --gpu L4", "--gpu does not apply"),
        ("--threads 2", "needs --device cpu"),
    ],
)
def test_flags_that_contradict_each_other_are_refused(tmp_path, flags, message):
    with pytest.raises(BenchError, match=message):
        doctor(tmp_path, LLAMA_8B, flags)


def test_ceilings_from_a_small_model_predict_a_larger_one():
    def seconds(demand):
        return (
            demand.weight_bytes / 20 + demand.product_flops / 400 + demand.kv_bytes / 10 + demand.attention_flops / 90
        )

    steps = [*(Demand(1, flops, 0, 0) for flops in (1, 16, 256)), Demand(1, 128, 0, 50), Demand(1, 16, 2, 6)]
    ceilings = fit_ceilings([(each, seconds(each)) for each in steps])
    assert ceilings.seconds(larger := Demand(30, 1000, 9, 70)) == pytest.approx(seconds(larger))
