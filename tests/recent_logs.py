"""Small logs in the forms of today's tools, with round numbers."""

import json


def nccl(
    name="all_reduce_perf", ranks=4, factor=1.5, sizes=(512, 1 << 20, 1 << 28), wrong=0, kind="float", more=""
):
    """A call takes 10 µs and moves 100 GB/s out of place, or 125 GB/s in place."""
    lines = [f"# Collective test starting: {name}"] if name else []
    lines += [
        "# nThread 1 nGpus 1 minBytes 8 maxBytes 9 step: 2(factor) warmup iters: 5 iters: 20 validation: 1"
    ]
    lines += [
        f"#  Rank {n:2} Group  0 Pid {70 + n:6} on  n1 device  {n} [0000:1b:00] Card 9" for n in range(ranks)
    ]
    placement = "time   algbw   busbw #wrong" + "  i_min  i_max  i_p99  i_cv%" * bool(more)
    lines += [
        f"#   size    count   type   redop    root   {placement}   {placement}" + " timestamp" * bool(more)
    ]
    for size in sizes:
        row = f"{size:12} {size // 4:12} {kind:>8}     sum      -1"
        for bytes_a_microsecond in (100_000, 125_000):
            time = 10 + size / bytes_a_microsecond
            row += (
                f"  {time:7.2f}  {size / time / 1e3:6.2f}  {factor * size / time / 1e3:6.2f}  {wrong:6}{more}"
            )
        lines.append(row + "  2026-01-02 03:04:05" * bool(more))
    lines += [
        f"# Out of bounds values : {wrong} {'FAILED' if wrong else 'OK'}",
        "# Avg bus bandwidth    : 7.7",
    ]
    return "\n".join(lines) + "\n"


def titan_line(text, second=0, hour=10):
    return f"[rank0]:[titan] 2026-01-02 {hour}:00:{second:02},000 - root - INFO - {text}\n"


def torchtitan(
    mesh="device mesh with parallelism: pp=1, dp_replicate=1, dp_shard=4, cp=1, tp=2, ep=4",
    start=1,
    hour=10,
    mfu="40.00%",
    loss="2.5000",
):
    """After the warm-up a device does 1,000, 1,200 and 2,000 tokens/s."""
    head = [
        f"Building {mesh}",
        "CUDA capacity: Card 9 with 79.10GiB memory",
        "Model llama3 8B size: 8,000 total parameters",
        f"Training starts at step {start}",
    ]
    text = "".join(titan_line(line, hour=hour) for line in head) if mesh else ""
    for n, rate in enumerate((7, 1000, 1200, 2000)):
        step = f"step: {start + 10 * n:2}  loss:  {loss}  grad_norm:  1.0000  memory: {n + 1}.00GiB(5.00%)"
        text += titan_line(f"{step}  tps: {rate:,}  tflops: 1,000.00  mfu: {mfu}", n + 1, hour)
        text += titan_line(
            f"validate step: {start + 10 * n + 1}  loss:  9.0  memory: 70.00GiB(90.00%)  tps: 99,999",
            n + 1,
            hour,
        )
    return text + titan_line("Training completed", 9, hour)


def megatron_arguments(**more):
    values = {
        "bf16": True,
        "fp16": False,
        "fp8": None,
        "micro_batch_size": 2,
        "seq_length": 100,
        "world_size": 2,
        **more,
    }
    lines = [f"  {name} {'.' * (48 - len(name))} {value}\n" for name, value in values.items()]
    return f"{'-' * 24} arguments {'-' * 24}\n{''.join(lines)}"


def megatron_iterations(
    times=("9000.0", "500.0", "400.0", "100.0"), steps=(1, 2, 3, 4), loss="lm loss: 2.500000E+00 |", total=4
):
    return "".join(
        f" [2026-01-02 03:04:05] iteration {step:8}/{total:8} | consumed samples: {8 * step:12} | "
        f"elapsed time per iteration (ms): {time} | global batch size:     8 | {loss} loss scale: 1.0 | "
        f"number of skipped iterations:   {int(not loss)} | number of nan iterations:   0 |\n"
        for step, time in zip(steps, times, strict=True)
    )


def trainer_console(rate=16.0, steps_a_second=2.0):
    entries = [
        {"loss": 2.5, "grad_norm": 1.0, "learning_rate": 0.1, "epoch": 0.5},
        {"eval_loss": 3.0, "eval_runtime": 1.0, "eval_samples_per_second": 900.0, "epoch": 1.0},
        {
            "train_runtime": 50.0,
            "train_samples_per_second": rate,
            "train_steps_per_second": steps_a_second,
            "train_loss": 2.0,
        },
    ]
    return "".join(f"\r 50%|##  | 1/2 [00:01<00:01, 77.0it/s]\r{entry}\n" for entry in entries)


def trainer_state(steps=100, has_summary=True):
    history = [{"loss": 2.5, "step": 10}, {"eval_runtime": 1.0, "eval_samples_per_second": 900.0, "step": 10}]
    summary = {
        "step": steps,
        "train_runtime": 50.0,
        "train_samples_per_second": 16.0,
        "train_steps_per_second": 2.0,
    }
    state = {"global_step": steps, "log_history": history + [summary] * has_summary, "train_batch_size": 8}
    return json.dumps(state, indent=2)


def mllog(start=1_700_000_000, seconds=600, status="success", rates=(10, 20, 60)):
    events = [
        (-90, "submission_benchmark", "resnet", {}),
        (-90, "submission_platform", "2xBig Box", {}),
        (-80, "init_start", None, {}),
        (-79, "init_start", None, {}),
        (0, "run_start", None, {}),
        (1, "run_start", None, {}),
        *((50, "tracked_stats", {"throughput": rate}, {}) for rate in rates),
        (60, "eval_accuracy", 0.7, {}),
        *[(seconds, "run_stop", None, {"status": status})] * bool(status),
    ]
    tables = (
        {"time_ms": 1000 * (start + at), "key": key, "value": value, "metadata": more}
        for at, key, value, more in events
    )
    return "".join(f":::MLLOG {json.dumps(table)}\n" for table in tables)


def _table(rows):
    lines = [f"{label + ':':<40} {value!s:<10}\n" for label, value in rows.items() if value is not None]
    return f"{' Serving Benchmark Result ':=^50}\n{''.join(lines)}{'=' * 50}\n"


def _results(completed, ttft):
    return {
        "Total input tokens": 1000 * completed,
        "Total generated tokens": 100 * completed,
        "Request throughput (req/s)": "5.00",
        "Output token throughput (tok/s)": "500.00",
        "Peak output token throughput (tok/s)": "900.00",
        "Total token throughput (tok/s)": "5500.00",
        "Mean TTFT (ms)": "50.00",
        "Median TTFT (ms)": ttft,
        "P99 TTFT (ms)": "90.00",
        "Median TPOT (ms)": "8.00",
        "P99 ITL (ms)": "12.00",
    }


def vllm(concurrency=8, completed=20, failed=0, ttft="40.00", limit=500):
    head = (
        f"Namespace(backend='openai', model='org/M', tokenizer='x', num_prompts=20, request_rate=inf, "
        f"goodput=['ttft:{limit}'])\nTraffic request rate: inf\nBurstiness factor: 1.0 (Poisson process)\n"
        f"Maximum request concurrency: {concurrency}\n"
    )
    rows = {"Successful requests": completed, "Failed requests": failed, "Request goodput (req/s)": "4.00"}
    return head + _table({**rows, **_results(completed, ttft)})


def sglang(completed=20):
    head = "benchmark_args=Namespace(backend='sglang', model=None, num_prompts=20, request_rate=4.0)\n"
    rows = {
        "Backend": "sglang",
        "Traffic request rate": 4.0,
        "Max request concurrency": "not set",
        "Successful requests": completed,
        "Total generated tokens (retokenized)": 7,
    }
    return head + head.replace("None", "'org/M'") + _table({**rows, **_results(completed, "40.00")})


def _saved(**more):
    figures = {
        "completed": 20,
        "total_input_tokens": 20000,
        "total_output_tokens": 2000,
        "request_throughput": 5.0,
    }
    return {**figures, "output_throughput": 500.001, **more, "median_ttft_ms": 40.0, "median_tpot_ms": 8.0}


def vllm_json(concurrency=8, **more):
    head = {"date": "20260102-030405", "backend": "openai", "model_id": "org/M", "num_prompts": 20}
    load = {"request_rate": "inf", "burstiness": 1.0, "max_concurrency": concurrency}
    return json.dumps({**head, **load, **_saved(**{"request_goodput:": 4.0, **more})}) + "\n"


def sglang_json(rate=4.0, **more):
    head = {
        "backend": "sglang",
        "request_rate": rate,
        "max_concurrency": None,
        "server_info": {"model_path": "org/M"},
    }
    return json.dumps({**head, **_saved(total_output_tokens_retokenized=7), **more}) + "\n"


CLEAN = {
    "nccl-tests": nccl(sizes=[1 << 28]),
    "torchtitan": torchtitan(),
    "megatron": megatron_arguments() + megatron_iterations(),
    "trainer console": trainer_console(),
    "trainer state": trainer_state(),
    "mllog": mllog(),
    "vllm": vllm(),
    "vllm json": vllm_json(),
    "sglang": sglang(),
    "sglang json": sglang_json(),
}
