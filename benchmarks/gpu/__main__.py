import argparse
import importlib.util
import os
import sys
import tempfile
from pathlib import Path

# All that it imports. Unlike an install, it does without Redis, PyAV and gRPC's add-ons.
NEEDED = (
    *("torch", "triton", "transformers", "grpc", "google", "psutil", "xxhash"),
    *("click", "rich", "numpy", "tokenizers", "safetensors", "huggingface_hub", "jinja2", "tqdm"),
)
PARTS = (
    *("quick", "llama", "gpt2", "formats", "awq", "fp8"),
    *("gpt_oss", "gemma4_text", "qwen3", "gemma3_text", "phi3", "adapters", "encoder", "whisper"),
)
VERDICT_SECONDS = 280  # Imports come before them.


def main() -> int:
    parser = argparse.ArgumentParser(prog="make gpu-check ARGS=")
    parser.add_argument("--only", action="append", choices=PARTS)
    parser.add_argument("--rounds", type=int, default=3, help="of each timing; 0 leaves them out")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with tiny models")
    arguments = parser.parse_args()
    if missing := [name for name in NEEDED if not importlib.util.find_spec(name)]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}; name another with PYTHON=")
    os.environ.update(HF_HUB_OFFLINE="1", TRITON_INTERPRET=str(int(arguments.rehearse)))

    import torch
    import transformers
    import triton

    from benchmarks.gpu import adapters, encoder, kernels, speech, text
    from benchmarks.gpu.report import Report
    from benchmarks.gpu.scale import FULL, REHEARSAL

    if arguments.rehearse:
        import tests.support.interpreter  # noqa: F401 (it makes the interpreter faster)
    elif not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} sees no GPU; ARGS=--rehearse runs without one")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False  # Or Whisper's float32 in transformers is not float32.

    scale, report = REHEARSAL if arguments.rehearse else FULL, Report(arguments.rehearse)
    where = "A rehearsal on the CPU, whose timings mean nothing"
    print(
        f"{where if arguments.rehearse else torch.cuda.get_device_name()}:",
        ", ".join(f"{each.__name__} {each.__version__}" for each in (torch, triton, transformers)),
    )

    runs = {"whisper": speech.run, "adapters": adapters.run, "encoder": encoder.run}

    def run_model(name: str) -> None:
        with tempfile.TemporaryDirectory() as folder, report.section(name):
            runs.get(name, text.run)(name, Path(folder), scale, arguments.rounds, report)

    for name in arguments.only or PARTS:
        if name == "quick":
            with report.verdict(VERDICT_SECONDS):
                with report.section("quick kernels"):
                    kernels.run(scale.common_formats, scale, report)
                run_model(name)
        elif name == "formats":
            with report.section(name):
                kernels.run(scale.formats, scale, report)
        elif name in (*scale.models, *runs):
            run_model(name)
        else:
            report.leave_out(f"{name}, which has no rehearsal")
    return report.finish()


if __name__ == "__main__":
    sys.exit(main())
