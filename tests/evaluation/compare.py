"""Runs lm-eval on a small task with its hf back end and through the HTTP port, and compares them.

Usage: python -m tests.evaluation.compare LM_EVAL_PROGRAM [MODEL]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.processes import GPT2, Deployment, environment, free_port

HERE = Path(__file__).parent.absolute()
TASK = "everyday_facts"
METRICS = ("acc", "acc_norm")
TOLERANCE = 2e-3  # As for every comparison of log-probabilities with transformers.


def evaluate(program, back_end, arguments):
    """Returns each question's record, in order."""
    with tempfile.TemporaryDirectory() as folder:
        command = [program, "--model", back_end, "--model_args", arguments, "--device", "cpu"]
        command += ["--tasks", TASK, "--include_path", HERE, "--batch_size", "8"]
        command += ["--log_samples", "--output_path", folder]
        env = environment(HF_DATASETS_OFFLINE="1", HF_DATASETS_CACHE=folder, no_proxy="127.0.0.1")
        done = subprocess.run(command, cwd=HERE, env=env, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"lm-eval failed with {back_end}:\n{done.stderr}")
        (samples,) = Path(folder).glob(f"*/samples_{TASK}_*.jsonl")
        records = map(json.loads, samples.read_text().splitlines())
        return sorted(records, key=lambda record: record["doc_id"])


def column(records, index):
    """Of every choice of every question: 0 is its log-likelihood, and 1 whether it is greedy."""
    return [choice[index] for record in records for choice in record["filtered_resps"]]


def main(program, model=GPT2):
    program, port = Path(program).absolute(), free_port()
    theirs = evaluate(program, "hf", f"pretrained={model},dtype=float32")
    with Deployment() as deployment:
        deployment.serve("--model", model, "--http-port", port)
        url = f"http://127.0.0.1:{port}/v1/completions"
        arguments = f"model={model},base_url={url},tokenizer_backend=huggingface"
        ours = evaluate(program, "local-completions", arguments)

    same = True
    print(f"{model}: {len(theirs)} questions, {len(column(theirs, 0))} choices")
    for metric in METRICS:
        hf, http = ([record[metric] for record in records] for records in (theirs, ours))
        print(f"{metric}: {sum(hf):g} right with hf, {sum(http):g} with local-completions")
        same &= hf == http
    pairs = zip(column(theirs, 0), column(ours, 0), strict=True)
    gap = max(abs(float(hf) - float(http)) for hf, http in pairs)
    greedy = [[str(flag) == "True" for flag in column(records, 1)] for records in (theirs, ours)]
    print(f"greedy choices: {sum(greedy[0])} with hf, {sum(greedy[1])} with local-completions")
    print(f"largest difference in a log-likelihood: {gap:.1e}")
    if not (same and greedy[0] == greedy[1] and gap <= TOLERANCE):
        sys.exit("The two back ends differ.")
    print("The two back ends agree on every question.")


if __name__ == "__main__":
    main(*sys.argv[1:])
