"""The GPU check's jobs, most important first. Each runs in a process of its own, and nothing here imports torch."""

from dataclasses import dataclass

TIMED_STAGES = ("speed", "roofline", "branches", "tuned", "graphs")  # stages that need the GPU to themselves


@dataclass(frozen=True)
class Job:
    stage: str
    function: str  # "module.function" in this package, which takes the device and the arguments, and yields rows
    arguments: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return " ".join((self.stage, *self.arguments))


def _each(stage: str, function: str, *cases: str) -> list[Job]:
    return [Job(stage, function, tuple(case.split())) for case in cases]


JOBS = [
    *_each("kernels", "correctness.check_kernels", "Llama-3.1-8B bfloat16", "Qwen3-0.6B bfloat16"),
    *_each("rewards", "correctness.check_reward", "qwen3 scalar", "qwen3 DPO"),
    *_each("generating", "generating.check_generating", "one-backbone", "two-models", "critique"),
    Job("teacher", "teacher.check_selection"),
    *_each("teacher", "teacher.check_log_probs", "qwen3", "gemma2"),
    *_each("paths", "paths.check_path", "judge", "process", "hosted", "experts", "hybrid", "wide-heads"),
    *_each("paths", "paths.check_path", "float8", "float8-decoding"),
    *_each("kernels", "correctness.check_float8_kernels", "float8"),
    *_each("experts", "experts.check_experts", "Qwen3-30B-A3B"),
    *_each("parallel", "parallel.check_ranks", "nccl", "shared-gpu"),
    *_each("tuning", "tuning.check_candidates", "tree_attention long_runs"),
    Job("tuning", "tuning.check_tuned_model"),
    Job("encoders", "encoders.check_encoders"),
    Job("memory", "memory.check_memory"),
    *_each("pool", "memory.check_server_pool", "server"),
    *_each("kernels", "correctness.check_wide_heads", "Gemma-4"),
    *_each("kernels", "correctness.check_shard_kernels", "Llama-3-70B"),
    *_each("tuning", "tuning.check_candidates", "decode_attention", "packed_attention token_log_prob"),
    *_each("kernels", "correctness.check_kernels", "Qwen3-0.6B float16", "Qwen3-0.6B float32", "ragged float16"),
    *_each("kernels", "correctness.check_encoder_kernels", "MiniLM-L6", "mpnet-base"),
    *_each("rewards", "correctness.check_reward", "qwen3 policy", "gemma2 scalar", "llama scalar", "qwen2 scalar"),
    *_each("sanitizer", "correctness.check_kernels", "ragged float16"),
    *_each("speed", "speed.measure_scoring", "Qwen3-0.6B", "Llama-3.1-8B"),
    *_each("speed", "speed.measure_judge", "judge"),
    *_each("speed", "teacher.measure_log_probs", "teacher"),
    Job("roofline", "roofline.measure_kernels"),
    *_each("branches", "speed.measure_streams", "Qwen3-0.6B"),
    *_each("branches", "speed.measure_branches", "Llama-3.1-8B"),
    *_each("tuned", "tuning.measure_tuning", "Qwen3-0.6B"),
    *_each("graphs", "speed.measure_graphs", "Qwen3-0.6B"),
]
STAGES = list(dict.fromkeys(job.stage for job in JOBS))
